// The page's sections, and the charts that every capture has.

// Lines over a capture's rows. A series has a name, a colour and values; a band has a low and a high value for each row.
function chart(rows, series, top, band) {
  const points = (values) => values.map((value, row) => [row, value, rows[row].name]);
  return lines("layer", rows.map((row, index) => [index, rowName(row)]), series.map(([name, colour, values]) => [name, colour, points(values)]),
    [0, top], band && [...points(band[0]), ...points(band[1]).reverse()]);
}

function norms({ rows }) {
  const [low, median, high] = [0, 1, 2].map((at) => rows.map((row) => row.norms[at]));
  const name = "median, in a band from the 10th to the 90th percentile";
  return el("div", { class: "norms" }, el("h3", {}, "Norm by layer"), chart(rows, [[name, COLOURS[0], median]], extent(high)[1], [low, high]));
}

function curve({ rows, probe, label }) {
  if (!probe) return null;
  if (probe.absent) return el("div", {}, el("h3", {}, "No probe"), note(probe.absent));
  const series = [
    ["accuracy", COLOURS[0], probe.layers.map((it) => it.accuracy)],
    ["AUC", COLOURS[2], probe.layers.map((it) => it.auc)],
    ["accuracy with shuffled labels", GREY, probe.layers.map((it) => it.baseline.accuracy)],
  ];
  return el("div", { class: "curve" }, el("h3", {}, `Probe for ${label} = ${probe.positive}, on ${probe.folds} held-out folds`), chart(rows, series, 1));
}

// A colour for each dot, and the legend. Many numbers get a ramp, and the rarest of many words are grey.
function colouring({ dots, label }) {
  const counts = new Map();
  for (const dot of dots) counts.set(dot.label, (counts.get(dot.label) ?? 0) + 1);
  if (counts.size > COLOURS.length && dots.every((dot) => Number.isFinite(Number(dot.label)))) {
    const ends = extent(dots.map((dot) => Number(dot.label)));
    const ramp = (value) => `hsl(${scale(ends, 260, 30)(value)} 70% 48%)`;
    return [dots.map((dot) => ramp(Number(dot.label))), ends.map((end) => [`${label} = ${number(end)}`, ramp(end)])];
  }
  const names = [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a)).slice(0, COLOURS.length).sort();
  const entries = names.map((name, index) => [`${label} = ${name}`, COLOURS[index]]);
  if (counts.size > names.length) entries.push([`${counts.size - names.length} others`, GREY]);
  return [dots.map((dot) => COLOURS[names.indexOf(dot.label)] ?? GREY), label === null ? [] : entries];
}

function placed(row, width, height, margin) {
  const [x, y] = [[0, margin, width - margin], [1, height - margin, margin]].map(([axis, from, to]) =>
    scale(extent(row.places.map((place) => place[axis])), from, to));
  return row.places.map((place) => [x(place[0]), y(place[1])]);
}

function scatter(capture, colours, row, hover) {
  const svg = el("svg", { viewBox: "0 0 560 360", role: "img" }, placed(row, 560, 360, 10).map(([cx, cy], index) => {
    const { prompt, label, text } = capture.dots[index];
    const dot = el("circle", { class: "dot", cx, cy, r: capture.dots.length > 300 ? 3 : 5, fill: colours[index] });
    dot.addEventListener("pointerenter", () => hover.replaceChildren(`Prompt ${prompt}${label ? ` (${label})` : ""}: ${text}`));
    return dot;
  }));
  const [across, up] = row.explained.map((share) => `${Math.round(100 * share)}%`);
  return [el("h3", {}, `Principal components of ${row.name}`), note(`${across} of the variance runs across, and ${up} upwards.`), svg];
}

function thumbnail(row, colours) {
  const canvas = el("canvas", { width: 152, height: 104 });
  const pen = canvas.getContext("2d");
  pen.globalAlpha = 0.6;
  placed(row, 152, 104, 4).forEach(([x, y], index) => {
    pen.fillStyle = colours[index];
    pen.fillRect(x - 1.5, y - 1.5, 3, 3);
  });
  return el("button", { type: "button", title: row.name }, canvas, row.layer ?? row.name);
}

function shading({ shaded, rows, scored_row }, row) {
  if (!shaded.length) return [];
  const isScore = scored_row === row;
  const value = (token) => (isScore ? token.score : token.norms?.[row]) ?? null;
  const sorted = shaded.flatMap((it) => it.tokens.map(value)).filter((it) => it !== null).sort((a, b) => a - b);
  // A first token's norm is often many times the others', and would leave them all pale.
  const median = sorted[sorted.length >> 1];
  const ends = isScore ? [0, 1] : extent(sorted.filter((it) => it <= 3 * median));
  const span = (token) => value(token) === null
    ? el("span", { class: "note" }, token.text)
    : el("span", { title: number(value(token)), style: `background:rgb(230 159 0 / ${Math.min(0.8, scale(ends, 0, 0.8)(value(token)))})` }, token.text);
  return [
    el("h3", {}, `Tokens by ${isScore ? "the probe's score" : "norm"} of ${rows[row].name}`),
    note(`The first ${shaded.length} prompts, from clear at ${number(ends[0])} to full at ${number(ends[1])}. Grey tokens have no frame.`),
    ...shaded.map(({ tokens, cut }) => el("div", { class: "shaded" }, cut[0] && "… ", tokens.map(span), cut[1] && " …")),
  ];
}

function captureSection(capture) {
  const { name, frames, dots, rows, width, probe } = capture;
  const sampled = dots.length && dots.length < frames ? ` The charts are of a random sample of ${number(dots.length)}.` : "";
  const head = [el("h2", {}, name), note(`${number(frames)} frames of width ${width}.${sampled}`), drawingOf(capture)];
  if (!dots.length) return el("section", {}, head);
  const [colours, entries] = colouring(capture);
  const [plot, text] = [el("div", { class: "scatter" }), el("div", {})];
  const hover = el("div", { class: "hover" }, "Point at a dot to see its prompt.");
  const thumbs = rows.map((row) => thumbnail(row, colours));
  const show = (row) => {
    thumbs.forEach((thumb, index) => thumb.setAttribute("aria-pressed", index === row));
    plot.replaceChildren(...scatter(capture, colours, rows[row], hover));
    text.replaceChildren(...shading(capture, row));
  };
  thumbs.forEach((thumb, row) => thumb.addEventListener("click", () => show(row)));
  const accuracies = probe?.layers?.map((it) => it.accuracy);
  show(capture.scored_row ?? accuracies?.indexOf(extent(accuracies)[1]) ?? rows.length >> 1);
  return el("section", {}, head,
    el("div", { class: "pair" }, el("div", {}, norms(capture), curve(capture)), el("div", {}, plot, legend(entries), hover)),
    rows.length > 1 && el("div", { class: "thumbs" }, thumbs), text);
}

function answers({ columns, prompts, runs }) {
  const longest = columns.reduce((a, b) => (b.cells.length > a.cells.length ? b : a)).cells;
  const cell = (it, first) => it && [
    it.prompt !== first.prompt && note(it.prompt),
    it.error ? el("span", { class: "error" }, it.error) : it.text,
    it.finish && it.finish !== "eos" && el("span", { class: "note" }, ` [${it.finish}]`),
    it.score !== null && el("p", { class: "note score" }, `probe score ${number(it.score)}`),
  ];
  const rows = longest.map((first, row) => [first.own ?? first.prompt, ...columns.map((column) => cell(column.cells[row], first))]);
  return el("section", { id: "answers" }, el("h2", {}, "Answers"),
    longest.length < prompts && note(`The first ${longest.length} of ${number(prompts)} prompts.`),
    columns.length < runs && note(`The first ${columns.length} of ${runs} runs.`),
    table(["prompt", ...columns.map((column) => (data.sweep ? column.name : "answer"))], rows));
}

function summary({ model, counts, timings, device, started, versions, pipeline, error, metrics }) {
  const tokens = `${number(counts.usage.prompt)} tokens read, ${number(counts.usage.generated)} generated`;
  const facts = [
    ["Model", `${model.source}: ${model.description}, ${model.layers} layers of width ${model.width}`],
    ["Prompts", `${number(counts.prompts)}${counts.failed ? `, of which ${number(counts.failed)} failed` : ""}; ${tokens}`],
    ["Run", `${started}, ${number(timings.run)} s on ${device}, tapline ${versions.tapline}`],
    ...Object.entries(metrics ?? {}).map(([name, value]) => [name, number(value)]),
  ];
  return [
    error && el("p", { class: "error" }, `This run is unfinished: ${error}`),
    el("dl", {}, facts.flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)])),
    el("details", {}, el("summary", {}, "The pipeline"), el("pre", {}, JSON.stringify(pipeline, null, 2))),
  ];
}

document.title = `${data.name} · tapline`;
document.body.append(el("main", {},
  el("h1", {}, data.name),
  summary(data.manifest),
  data.sweep && el("section", { id: "sweep" }, el("h2", {}, "Sweep"),
    note("The facts above, and the charts of captures below, are of its first run."), table(data.sweep[0], data.sweep.slice(1)),
    metrics(data.points)),
  data.answers && answers(data.answers),
  data.captures.map(captureSection)));
