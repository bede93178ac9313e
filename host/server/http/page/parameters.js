// A control for each of a pipeline's parameters.

import { element } from "./answer.js";

function control({ type, min, max, choices }) {
  if (type === "boolean") return element("input", { type: "checkbox" });
  if (choices) return element("select", {}, ...choices.map((choice) => new Option(choice, choice)));
  if (type === "text") return element("input", { type: "text" });
  return element("input", { type: "range", min, max, step: type === "integer" ? 1 : "any" });
}

function valueOf(input) {
  if (input.type === "checkbox") return input.checked;
  if (input.type !== "range") return input.value;
  // The slider moves freely, so that any default fits it. Its value has about three digits.
  const digits = Math.min(Math.max(2 - Math.floor(Math.log10(input.max - input.min)), 0), 20);
  return Math.min(Math.max(Number(Number(input.value).toFixed(digits)), input.min), input.max);
}

// Fills `place`, and returns an object that holds the values from then on.
// A parameter keeps its value in `earlier`, unless its definition has changed.
export function showParameters(place, parameters, earlier) {
  const values = Object.create(null);
  const field = ([name, parameter]) => {
    const [input, shown] = [control(parameter), element("span", { className: "value" })];
    const isSame = JSON.stringify(earlier?.parameters[name]) === JSON.stringify(parameter);
    const set = (value) => {
      values[name] = value;
      shown.textContent = input.type === "range" ? value : "";
    };
    set(isSame ? earlier.values[name] : parameter.default);
    input[input.type === "checkbox" ? "checked" : "value"] = values[name];
    input.addEventListener("input", () => set(valueOf(input)));
    return element("label", {}, name, shown, input, element("small", {}, parameter.description ?? ""));
  };
  place.replaceChildren(...Object.entries(parameters).map(field));
  return values;
}
