// The chat, and the choice of a pipeline.

import { Answer, element, shade } from "./answer.js";
import { complete, pipelines, setToken } from "./host.js";
import { showParameters } from "./parameters.js";

const POLL_MS = 700;
const byId = (id) => document.getElementById(id);

let listing = [];
// The chosen pipeline's entry in the listing, with its parameters' `values`.
let current;
// Each has a `question`, its `answers`, and the `row` that shows those.
let turns = [];
// Stops the answer under way.
let running;

async function refresh() {
  try {
    listing = await pipelines();
    byId("login").hidden = true;
    const names = listing.filter((entry) => entry.generates !== false).map((entry) => entry.name);
    setOptions(byId("pipeline"), names.map((name) => [name, name]));
    showPipeline();
  } catch (error) {
    byId("login").hidden = error.status !== 401;
    showProblem(error.status === 401 ? "" : `The host does not answer: ${error.message}`);
  }
}

// Keeps what is selected, and leaves an unchanged list alone, since it may be open.
function setOptions(select, options) {
  if (JSON.stringify([...select.options].map((option) => [option.text, option.value])) === JSON.stringify(options)) return;
  const selected = select.value;
  select.replaceChildren(...options.map(([text, value]) => new Option(text, value, false, value === selected)));
}

function showProblem(text) {
  byId("problem").hidden = !text;
  if (byId("problem").textContent !== text) byId("problem").textContent = text;
}

function showPipeline() {
  const entry = { parameters: {}, readouts: {}, ...listing.find(({ name }) => name === byId("pipeline").value) };
  showProblem(entry.error ? `${entry.revision ? "The latest edit was refused" : "It cannot be loaded"}: ${entry.error}` : "");
  const isSame = current?.name === entry.name;
  if (current && isSame && current.revision === entry.revision) return;

  const reloaded = current && isSame ? `, reloaded at ${new Date().toLocaleTimeString()}` : "";
  byId("status").textContent = entry.revision ? `Revision ${entry.revision}${reloaded}` : entry.name ? "" : "No pipeline generates.";
  current = { ...entry, values: showParameters(byId("parameters"), entry.parameters, isSame ? current : undefined) };
  setOptions(byId("readout"), Object.entries(entry.readouts).flatMap(readoutOptions));
  byId("shading").hidden = byId("readout").options.length === 0;
  update();
}

// One option for each value of a capture's frames.
function readoutOptions([name, { rows, width }]) {
  return Array.from({ length: rows.length * width }, (_, index) => {
    const row = Math.floor(index / width);
    const words = [name, rows.length > 1 && `layer ${rows[row].layer ?? row}`, width > 1 && `value ${index % width}`];
    return [words.filter(Boolean).join(", "), JSON.stringify([name, index])];
  });
}

function update() {
  const answers = turns.flatMap((turn) => turn.answers);
  const largest = shade(answers, ...JSON.parse(byId("readout").value || "[]"));
  [byId("least").textContent, byId("most").textContent] = [-largest, largest].map((end) => (end ? end.toPrecision(3) : ""));
  byId("send").disabled = Boolean(running) || !current?.revision;
  byId("again").disabled = byId("send").disabled || turns.length === 0;
  byId("stop").disabled = !running;
}

// The route and the fields that ask for an answer to the last turn.
function request() {
  const fields = {
    model: current.name,
    parameters: current.values,
    readouts: Object.keys(current.readouts),
    max_tokens: byId("limit").valueAsNumber || null,
  };
  const texts = turns.flatMap(({ question, answers }) => [question, answers.find((it) => it.chosen.checked)?.content]);
  texts.pop();
  if (!current.takes_messages) return ["v1/completions", { ...fields, prompt: texts.at(-1) }];
  const messages = texts.map((content, index) => ({ role: index % 2 ? "assistant" : "user", content }));
  return ["v1/chat/completions", { ...fields, messages }];
}

async function answerLastTurn() {
  const [turn, [route, fields]] = [turns.at(-1), request()];
  const settings = Object.entries(current.values).map(([name, value]) => `${name} = ${value}`);
  const answer = new Answer(`turn-${turns.length}`, [current.name, ...settings].join(", "));
  turn.answers.push(answer);
  turn.row.append(answer.card);
  answer.card.scrollIntoView();
  running = new AbortController();
  update();
  try {
    for await (const chunk of complete(route, fields, running.signal)) {
      const list = byId("turns");
      const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
      answer.add(chunk);
      update();
      if (isAtEnd) list.scrollTop = list.scrollHeight;
    }
  } catch (error) {
    if (running.signal.aborted) answer.note("Stopped.");
    else answer.fail(error.message);
  }
  running = undefined;
  update();
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const [question, row] = [byId("message").value, element("div", { className: "answers" })];
  byId("message").value = "";
  byId("turns").append(element("p", { className: "question" }, question), row);
  turns.push({ question, row, answers: [] });
  answerLastTurn();
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("send").click();
});
byId("login").addEventListener("submit", async (event) => {
  event.preventDefault();
  setToken(byId("token").value.trim());
  await refresh();
  byId("status").textContent = byId("login").hidden ? byId("status").textContent : "That is not the host's token.";
});
byId("clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  byId("turns").replaceChildren();
  update();
});
byId("again").addEventListener("click", answerLastTurn);
byId("stop").addEventListener("click", () => running.abort());
byId("pipeline").addEventListener("change", showPipeline);
byId("readout").addEventListener("change", update);

update();
await refresh();
setInterval(() => byId("login").hidden && refresh(), POLL_MS);
