"use strict";
const ROW_HEIGHT = 24;
const PICTURE_WIDTH = 72;
const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const kindOf = (step) => step.kind ?? "kernel";
const steps = () => report.graphs[byId("graph").value]?.steps ?? [];
let chosen = 0;

// Strings become text nodes, so nothing in a report is ever read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function shape(tag, attributes) {
  const made = document.createElementNS(byId("picture").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function duration(seconds) {
  return seconds < 1e-3 ? `${(seconds * 1e6).toFixed(0)} µs` : `${(seconds * 1e3).toFixed(2)} ms`;
}

function listedSteps() {
  const all = steps();
  const wanted = byId("filter").value.toLowerCase();
  const words = (step) => [step.name, kindOf(step), ...step.origins.flatMap(Object.values)];
  const matches = (n) => words(all[n]).some((word) => word.toLowerCase().includes(wanted));
  const numbers = [...all.keys()].filter(matches);
  if (byId("slowest").checked) numbers.sort((a, b) => (all[b].seconds ?? 0) - (all[a].seconds ?? 0));
  return numbers;
}

function row(number) {
  const step = steps()[number];
  const last = step.origins.at(-1);
  const made = element("button", "row",
    element("span", `name ${kindOf(step)}`, step.name),
    element("span", "where", last ? last.module || last.line : ""),
    element("span", "time", step.seconds ? duration(step.seconds) : ""));
  made.dataset.steps = number;
  made.title = `${kindOf(step)} ${step.name}`;
  made.onclick = made.onfocus = () => choose(number);
  return made;
}

// A dot for each step, and an arc to it from each step whose result it reads.
function drawPicture(numbers) {
  const x = PICTURE_WIDTH - 8;
  const heights = new Map(numbers.map((number, place) => [number, (place + 0.5) * ROW_HEIGHT]));
  const arcs = [];
  const dots = [];
  for (const [number, y] of heights) {
    const step = steps()[number];
    for (const input of step.inputs.filter((n) => heights.has(n))) {
      const from = heights.get(input);
      const bend = x - Math.min(20 * Math.log2(Math.abs(y - from) / ROW_HEIGHT), 80);
      const d = `M${x},${from} C${bend},${from} ${bend},${y} ${x},${y}`;
      arcs.push(shape("path", { d, "data-steps": `${input} ${number}` }));
    }
    dots.push(shape("circle", { cx: x, cy: y, r: 5, class: kindOf(step) }));
  }
  byId("picture").setAttribute("width", PICTURE_WIDTH);
  byId("picture").setAttribute("height", numbers.length * ROW_HEIGHT);
  byId("picture").replaceChildren(...arcs, ...dots);
}

function showList() {
  const numbers = listedSteps();
  byId("rows").replaceChildren(...numbers.map(row));
  drawPicture(numbers);
  choose(numbers.includes(chosen) ? chosen : numbers[0]);
}

function speed(step) {
  const rate = step.bytes / step.seconds;
  const meter = element("meter", "");
  meter.value = rate / report.bandwidth;
  return element("p", "", meter,
    `${duration(step.seconds)} for ${(step.bytes / 1e6).toPrecision(3)} MB: ` +
    `${(rate / 1e9).toFixed(1)} GB/s, where a large copy reaches ` +
    `${(report.bandwidth / 1e9).toFixed(1)} GB/s` +
    (step.flops ? `. It multiplies at ${(step.flops / step.seconds / 1e9).toFixed(0)} GFLOP/s` : ""));
}

function origins(step) {
  const lines = new Map();
  for (const origin of step.origins) {
    const key = JSON.stringify([origin.module, origin.line]);
    lines.set(key, [...(lines.get(key) ?? []), origin]);
  }
  const rows = [...lines.values()].map((group) => element("tr", "",
    element("td", "where", group[0].line),
    element("td", "name", report.code[group[0].line] ?? ""),
    element("td", "where", group[0].module),
    element("td", "", group.map((origin) => origin.operator).join(", "))));
  return element("div", "origins", element("h3", "", "Your code"), element("table", "", ...rows));
}

function refusals(step) {
  if (!step.refusals?.length) return "";
  const rows = step.refusals.map(({ place, reason }) =>
    element("tr", "", element("td", "where", place), element("td", "", reason)));
  const table = element("table", "", ...rows);
  return element("div", "origins", element("h3", "", "Not fused with"), table);
}

// The IR's numbered origins are listed above it already, so each line just names its operator.
function annotated(ir) {
  const operators = new Map();
  return ir.split("\n").flatMap((line) => {
    const origin = line.match(/^origin (\d+) "([^"]*)"/);
    if (origin) operators.set(origin[1], origin[2]);
    if (origin || line.startsWith("version ")) return [];
    const [code, number] = line.split(/  @(\d+)$/);
    return [[code, number ? element("span", "where", `  # ${operators.get(number)}`) : ""]];
  });
}

// A long line wraps to the right of its own indentation.
function listing(lines) {
  return element("pre", "", ...lines.map((parts) => {
    const line = element("div", "line", ...parts);
    line.style.setProperty("--hang", `${parts[0].search(/\S|$/) + 4}ch`);
    return line;
  }));
}

function choose(number) {
  chosen = number;
  for (const old of byId("scroller").querySelectorAll(".chosen")) old.classList.remove("chosen");
  for (const item of document.querySelectorAll(`[data-steps~="${number}"]`)) {
    item.classList.add("chosen");
  }
  const step = steps()[number];
  if (!step) return byId("detail").replaceChildren(element("p", "where", "No steps."));
  const panes = { IR: step.ir, "Generated source": step.source, Why: step.reason };
  const sides = Object.entries(panes).filter(([, text]) => text).map(([title, text]) =>
    element("div", "", element("h3", "", title),
      listing(title === "IR" ? annotated(text) : text.split("\n").map((line) => [line]))));
  const heading = element("h2", kindOf(step), `${kindOf(step)} ${step.name}`);
  byId("detail").replaceChildren(
    element("div", "", heading, step.seconds ? speed(step) : ""),
    origins(step),
    refusals(step),
    element("div", "sides", ...sides));
}

function addTab(title, remarks) {
  const tab = element("button", "", remarks ? `${title} (${remarks.length})` : title);
  tab.disabled = remarks?.length === 0;
  tab.onclick = () => {
    for (const other of byId("tabs").children) other.classList.toggle("chosen", other === tab);
    byId("steps-view").hidden = Boolean(remarks);
    byId("remarks-view").hidden = !remarks;
    byId("remarks-view").replaceChildren(...(remarks ?? []).map(({ place, reason }) =>
      element("article", "", element("p", "name", place), element("pre", "", reason))));
  };
  byId("tabs").append(tab);
  return tab;
}

function fallbackRemark(step) {
  const place = step.origins.slice(0, 1).flatMap((origin) => [origin.module, origin.line]);
  return { place: [step.name, ...place].join("  "), reason: step.reason };
}

const everyStep = report.graphs.flatMap((graph) => graph.steps);
byId("summary").textContent = report.summary;
report.graphs.forEach((graph, n) => byId("graph").add(new Option(`Graph ${n}: ${graph.kind}`, n)));
byId("by-time").hidden = !report.bandwidth;
for (const id of ["graph", "filter", "slowest"]) byId(id).oninput = showList;
byId("rows").onkeydown = (event) => {
  const side = { ArrowUp: "previousSibling", ArrowDown: "nextSibling" }[event.key];
  if (!side) return;
  event.preventDefault();
  event.target[side]?.focus();
};
addTab("Steps", null).click();
addTab("Fallbacks", everyStep.filter((step) => step.kind === "fallback").map(fallbackRemark));
addTab("Graph breaks", report.graph_breaks);
addTab("Recompiles", report.recompiles);
addTab("Memory", report.peaks);
addTab("Not fused", report.refusals);
addTab("Notes", report.notes.map((note) => ({ place: "", reason: note })));
showList();
