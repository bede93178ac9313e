// The drawings of read-outs, attention patterns and experts. A token's own white space is made visible.
const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
const tint = (share) => `background:rgb(${share < 0 ? "213 94 0" : "0 114 178"} / ${0.75 * Math.min(1, Math.abs(share) || 0)})`;
const rowName = (row) => String(row.layer ?? row.name);
const frameName = (frame) => (frame.token === null ? "(all)" : visible(frame.token));

// `cell` takes a row's and a column's index, and returns the cell's text, its title and its style.
function grid(corner, columns, rows, cell) {
  return el("div", { class: "scroll" }, el("table", { class: "cells" },
    el("tr", {}, el("th", {}, corner), columns.map((name) => el("th", {}, el("span", {}, name)))),
    rows.map((name, row) => el("tr", {}, el("th", {}, name), columns.map((_, column) => {
      const [text, title, style] = cell(row, column);
      return el("td", { title, style }, text);
    })))));
}

// Draws again whenever a menu changes. A menu is a name and its entries, and `draw` gets the index chosen in each.
function withMenus(menus, draw) {
  const selects = menus.map(([name, entries]) => el("select", { name }, entries.map((entry) => el("option", {}, String(entry)))));
  const body = el("div", {});
  const show = () => body.replaceChildren(...[draw(...selects.map((it) => it.selectedIndex))].flat().filter(Boolean));
  selects.forEach((select) => select.addEventListener("change", show));
  show();
  return [el("p", { class: "menus" }, selects.map((select) => select.length > 1 && el("label", {}, `${select.name} `, select))), body];
}

const promptMenu = (prompts) => ["prompt", prompts.map((it) => `${it.prompt}: ${it.tokens.join("").slice(0, 50)}`)];
const headMenu = (heads) => ["head", heads ?? [0]];
const cutNote = ({ is_cut, frames }) => is_cut && note(`Only the first ${frames.length} of its frames are shown.`);

// The logit lens: tokens across, layers down.
function lens({ content: prompts, rows, heads }) {
  const named = prompts[0].of?.map((text, at) => `${at}, such as ${visible(text)}`) ?? ["top"];
  return [el("h3", {}, "Logit lens"), withMenus([promptMenu(prompts), headMenu(heads), ["token", named]], (prompt, head, at) => {
    const { frames, of } = prompts[prompt];
    const part = (row) => row * (heads?.length ?? 1) + head;
    const value = (row, frame, rank = at) => frames[frame].values[part(row)][rank] ?? 0;
    const ends = extent(rows.flatMap((_, row) => frames.map((_, frame) => value(row, frame))));
    return [
      note(of ? `The value of ${visible(of[at])} after each token.` : "The likeliest next token. Point at a cell for the others."),
      grid("layer", frames.map(frameName), rows.map(rowName), (row, frame) => {
        const top = frames[frame].top[part(row)]?.map(visible);
        const ranks = top?.map((text, rank) => `${text}  ${number(value(row, frame, rank))}`).join("\n");
        return [top?.[0] ?? number(value(row, frame)), ranks ?? "", tint(scale(ends, 0, 1)(value(row, frame)))];
      }),
      cutNote(prompts[prompt]),
    ];
  })].flat();
}

// One head's attention: each line is a token, and each column a key that it looks at.
function pattern({ content: prompts, rows, heads, keys }) {
  const menus = [promptMenu(prompts), ["layer", rows.map(rowName)], headMenu(heads)];
  return [el("h3", {}, "Attention"), withMenus(menus, (prompt, row, head) => {
    const { frames, tokens } = prompts[prompt];
    const lines = frames.map((frame) => frame.values[row * (heads?.length ?? 1) + head]);
    const columns = keys ?? tokens.slice(0, extent(lines.map((line) => line.length))[1]).map(visible);
    const drawn = grid("", columns, frames.map(frameName), (frame, key) => {
      const value = lines[frame][key] ?? 0;
      return [keys ? number(value) : "", `${frameName(frames[frame])} to ${columns[key]}: ${number(value)}`, tint(value)];
    });
    drawn.classList.toggle("narrow", !keys);
    return [drawn, cutNote(prompts[prompt])];
  })].flat();
}

// Each layer's and head's mean share of a token's logit, or of the difference between two.
function attribution({ content: { of, frames, means }, rows, heads }) {
  const choices = of.map((text, at) => [`${at}, such as ${visible(text)}`, (first) => means[first + at]]);
  if (of.length === 2) choices.unshift(["the first minus the second", (first) => means[first] - means[first + 1]]);
  const columns = heads?.map(String) ?? ["all"];
  return [el("h3", {}, "Direct logit attribution"), withMenus([["token", choices.map(([name]) => name)]], (choice) => {
    const value = (row, head) => choices[choice][1]((row * columns.length + head) * of.length);
    const largest = extent(rows.flatMap((_, row) => columns.map((_, head) => Math.abs(value(row, head)))))[1];
    return [
      note(`The mean of ${number(frames)} frames. Blue raises the logit, and orange lowers it.`),
      grid(heads ? "layer \\ head" : "layer", columns, rows.map(rowName), (row, head) =>
        [value(row, head).toFixed(2), `${rows[row].name}${heads ? `, head ${heads[head]}` : ""}`, tint(value(row, head) / largest)]),
    ];
  })].flat();
}

function features({ content: { seen, features }, rows }) {
  const name = (it) => `${it.id}${rows.length > 1 ? ` of ${rows[it.row].name}` : ""}, in ${number(it.frames)} frames`;
  return [
    el("h3", {}, "Top contexts of features"),
    note(`${number(seen)} features are active. These ${features.length} have the largest sums of activations.`),
    withMenus([["feature", features.map(name)]], (feature) =>
      table(["activation", "prompt", `feature ${name(features[feature])}`], features[feature].contexts.map(({ value, prompt, text }) =>
        [number(value), String(prompt), [text[0], el("mark", {}, text[1]), text[2]]]))),
  ].flat();
}

// The experts that each token is sent to, heaviest first. The colour is that of the first.
function experts({ content: prompts, rows, units }) {
  return [el("h3", {}, "Experts by token"), withMenus([promptMenu(prompts)], (prompt) => [
    grid("layer", prompts[prompt].frames.map(frameName), rows.map(rowName), (row, frame) => {
      const weights = prompts[prompt].frames[frame].values[row].map((weight, at) => [units?.[at] ?? at, weight]);
      const chosen = weights.filter(([, weight]) => weight !== 0).sort((a, b) => b[1] - a[1]);
      const title = chosen.map(([expert, weight]) => `expert ${expert}: ${number(weight)}`).join("\n");
      const colour = chosen.length ? `background:hsl(${(chosen[0][0] * 137.5) % 360} 60% 50% / 0.35)` : "";
      return [chosen.slice(0, 4).map(([expert]) => expert).join(" "), title, colour];
    }),
    cutNote(prompts[prompt]),
  ])].flat();
}

// The mean metric of each patch, or how much of the way from the prompt's own metric to the other prompt's it goes.
function patch({ content: { means, tokens, prompts, others, base, source }, rows, heads }) {
  const views = [["the metric", (value) => value.toFixed(2)]];
  if (source !== null && source !== base) views.unshift(["the share recovered", (value) => `${Math.round((100 * (value - base)) / (source - base))}%`]);
  const columns = heads?.map(String) ?? tokens.map((token) => (token ? `${token[0]}\n${visible(token[1])}` : "all"));
  const value = (row, column) => means[heads ? row * heads.length + column : column * rows.length + row];
  const largest = extent(means.map((it) => Math.abs(it - base)))[1] * (source < base && source !== null ? -1 : 1);
  const left = others ? ` ${number(others)} with another number of tokens are left out.` : "";
  return [el("h3", {}, "Activation patching"),
    note(`The mean of ${number(prompts)} prompts.${left} Untouched, the metric is ${number(base)}${source === null ? "" : `, and that of the other prompt ${number(source)}`}.`),
    withMenus([["show", views.map(([name]) => name)]], (view) =>
      grid(heads ? "layer \\ head" : "layer", columns, rows.map(rowName), (row, column) =>
        [views[view][1](value(row, column)), `${rows[row].name}: ${number(value(row, column))}`, tint((value(row, column) - base) / largest)])),
  ].flat();
}

function drawingOf({ drawing }) {
  const items = drawing && (drawing.content.features ?? drawing.content.means ?? drawing.content);
  if (!items?.length) return null;
  return el("div", { class: drawing.kind }, { lens, pattern, attribution, features, experts, patch }[drawing.kind](drawing));
}

// A chart for each metric of a sweep, against one of its keys. Each combination of the other keys is a line.
function metrics(points) {
  const names = [...new Set(points.flatMap((point) => Object.keys(point.metrics ?? {})))];
  if (!names.length) return null;
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const isNumeric = (key) => points.every((point) => typeof point.values[key] === "number");
  const keys = Object.keys(points[0].values).sort((a, b) => isNumeric(b) - isNumeric(a));
  return el("div", { class: "metrics" }, withMenus([["against", keys]], (chosen) => {
    const key = keys[chosen];
    const labels = [...new Set(points.map((point) => text(point.values[key])))];
    const place = (point) => (isNumeric(key) ? point.values[key] : labels.indexOf(text(point.values[key])));
    const marks = new Map(points.map((point) => [place(point), text(point.values[key])]).sort((a, b) => a[0] - b[0]));
    const others = (point) => keys.filter((it) => it !== key).map((it) => `${it} = ${text(point.values[it])}`).join(", ");
    return el("div", { class: "pair" }, names.map((name) => {
      const known = points.filter((point) => point.metrics?.[name] !== undefined).sort((a, b) => place(a) - place(b));
      const series = [...new Set(known.map(others))].map((line, index) => [line || name, COLOURS[index % COLOURS.length],
        known.filter((point) => others(point) === line).map((point) => [place(point), point.metrics[name], `${key} = ${text(point.values[key])}`])]);
      return el("div", {}, el("h3", {}, name), lines(key, [...marks], series, extent([0, ...known.map((point) => point.metrics[name])])));
    }));
  }));
}
