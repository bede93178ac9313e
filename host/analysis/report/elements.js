"use strict";
// Users' text only ever becomes text nodes, through `append`.
const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8a6fdf", "#b5a300"];
const GREY = "#8b949e";
const SVG = new Set(["svg", "line", "text", "circle", "polyline", "polygon", "title"]);

function el(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

const note = (text) => el("p", { class: "note" }, text);
const number = (value) => value.toLocaleString("en", Number.isInteger(value) ? {} : { maximumSignificantDigits: 3 });
const extent = (values) => values.reduce(([low, high], it) => [Math.min(low, it), Math.max(high, it)], [Infinity, -Infinity]);
const scale = ([low, high], from, to) => (value) => from + (to - from) * (high > low ? (value - low) / (high - low) : 0.5);
const legend = (entries) =>
  el("p", { class: "legend" }, entries.map(([name, colour]) => el("span", {}, el("i", { style: `background:${colour}` }), name)));

function roundStep(high) {
  const unit = 10 ** Math.floor(Math.log10(high / 4));
  return [1, 2, 5, 10].map((it) => it * unit).find((step) => step * 4 >= high);
}

// Lines between a low and a high value. A mark is a place on the axis and its label. A series has a name, a colour and
// points, each a place, a value and a title. A band is the outline of an area.
function lines(axis, marks, series, [low, high], band) {
  const step = low === 0 && high === 1 ? 0.25 : roundStep(high - low || 1);
  const [first, last] = [Math.floor(low / step), Math.ceil((high > low ? high : low + 1) / step)];
  const ticks = Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
  const [x, y] = [scale(extent(marks.map(([place]) => place)), 62, 545), scale([ticks[0], ticks.at(-1)], 170, 10)];
  const path = (points) => points.map(([place, value]) => `${x(place)},${y(value)}`).join(" ");
  const every = Math.ceil(marks.length / 16);
  const svg = el("svg", { viewBox: "0 0 560 205", role: "img" },
    ticks.flatMap((tick) => [
      el("line", { class: "grid", x1: 52, x2: 555, y1: y(tick), y2: y(tick) }),
      el("text", { x: 46, y: y(tick) + 4, "text-anchor": "end" }, number(tick)),
    ]),
    marks.map(([place, label], index) => index % every === 0 && el("text", { x: x(place), y: 186, "text-anchor": "middle" }, label)),
    el("text", { x: 303, y: 202, "text-anchor": "middle" }, axis),
    band && el("polygon", { points: path(band), fill: COLOURS[0], opacity: 0.18 }),
    series.flatMap(([name, colour, points]) => [
      el("polyline", { points: path(points), fill: "none", stroke: colour, "stroke-width": 2 }),
      ...points.map(([place, value, title]) =>
        el("circle", { cx: x(place), cy: y(value), r: 3, fill: colour }, el("title", {}, `${title}: ${name} ${number(value)}`))),
    ]));
  return [svg, legend(series)];
}

function table(header, rows) {
  const row = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  return el("div", { class: "scroll" }, el("table", {}, row("th", header), rows.map((cells) => row("td", cells))));
}
