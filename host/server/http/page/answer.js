// One answer's card, and the shading of its tokens. All text goes into the page as text nodes.

export function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

export class Answer {
  content = "";
  // Each has a `span`, and the `values` of its token by capture.
  tokens = [];
  #thoughts = element("div", { className: "thoughts" });
  #text = element("div", { className: "text" });
  #footer = element("footer");

  // The answers of one `turn` are alternatives. The chat goes on from the one that is checked.
  constructor(turn, title) {
    this.chosen = element("input", { type: "radio", name: turn, checked: true, title: "Go on from this answer" });
    const label = element("label", {}, this.chosen, title);
    this.card = element("article", { className: "answer" }, label, this.#thoughts, this.#text, this.#footer);
  }

  add({ choices: [choice], usage, system_fingerprint: revision }) {
    if (usage) {
      const cached = usage.prompt_tokens_details.cached_tokens;
      this.note(`${usage.completion_tokens} tokens after ${usage.prompt_tokens}, ${cached} cached. Revision ${revision}.`);
    }
    if (!choice) return;
    const { content = choice.text, reasoning_content: thoughts } = choice.delta ?? choice;
    const readouts = (choice.readouts ?? []).filter((readout) => readout.phase === "generated");
    // The last chunk may bring the frames of many tokens, which belong to none of its text.
    const values = new Map(choice.finish_reason ? [] : readouts.map((readout) => [readout.capture, readout.values]));
    this.content += content ?? "";
    if (thoughts) this.#write(this.#thoughts, thoughts, values);
    if (content) this.#write(this.#text, content, values);
    if (!choice.finish_reason && readouts.some((readout) => readout.text === null)) this.#write(this.#text, "\u25A0", values);
    if (choice.stopped_by) this.note(`Halted by ${choice.stopped_by.plugin}: ${choice.stopped_by.reason}.`);
    if (choice.finish_reason === "length") this.note("Cut off at the limit.");
  }

  note(text) {
    this.#footer.append(`${text} `);
  }

  fail(message) {
    this.card.append(element("p", { className: "error" }, message));
  }

  #write(place, text, values) {
    const span = element("span", {}, text);
    place.append(span);
    this.tokens.push({ span, values });
  }
}

// Shades all answers on one scale, by value `index` of a capture. Returns the size at which the shade is full.
export function shade(answers, capture, index) {
  const tokens = answers.flatMap((answer) => answer.tokens).map(({ span, values }) => [span, values.get(capture)?.[index]]);
  const largest = tokens.reduce((most, [, value = 0]) => Math.max(most, Math.abs(value)), 0);
  for (const [span, value] of tokens) {
    const strength = Math.round((70 * Math.abs(value)) / largest);
    span.style.backgroundColor = strength ? `rgb(var(--${value < 0 ? "negative" : "positive"}) / ${strength}%)` : "";
    span.title = value === undefined ? "" : `${capture}: ${value.toPrecision(4)}`;
  }
  return largest;
}
