"use strict";
// People's text reaches the page only as text nodes. Only the lines in view and one entry are ever built.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const [kind, search, list] = ["kind", "search", "list"].map(byId);
const LINES_AT_A_TIME = 100;
const LEVELS = 99;
const COLOURS = ["#d7263d", "#1f77d0", "#0b9a5b", "#9b4ddf", "#c77700", "#0e9aa7", "#d6459b", "#7f8c1a"];
let matches = [];

function element(tag, attributes, ...children) {
  const node = ["svg", "text", "title", "circle"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Characters that would break a line, vanish, or reverse the text around them are spelled out.
const SIGNS = { "\n": "↵", "\r": "␍", "\t": "⇥" };
const spelled = (sign) => SIGNS[sign] ?? `‹${sign.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}›`;
const visible = (text) => text.replace(/[\p{Cc}\p{Cs}\u2028-\u202e\u2066-\u2069]/gu, spelled);
const alone = (text) => visible(text).replace(/\p{Cf}/gu, spelled).replace(/^ +| +$/g, (run) => "·".repeat(run.length));
const token = (text) => element("bdi", { class: "token" }, alone(text));
const muted = (text) => element("span", { class: "muted" }, text);
const percent = (share) => `${Number((100 * share).toPrecision(share < 0.1 ? 2 : 3))}%`;
const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function line(name, entry, figure) {
  const tokens = element("span", {}, ...entry.tokens.slice(0, 6).map(([text]) => token(text)));
  const number = element("span", {}, entry.index);
  return element("a", { class: "line", href: `#${name}-${entry.index}` }, number, muted(figure), tokens);
}

// Its own number comes first; then a whole token and a part of one, by their shares; then any other text.
function relevance(entry, query) {
  if (String(entry.index) === query) return 4;
  entry.words ??= entry.tokens.map(([text, count]) => [text.toLowerCase(), count / entry.rows]);
  const share = (test) => entry.words.reduce((sum, [word, part]) => sum + (test(word) ? part : 0), 0);
  const [whole, partial] = [share((word) => word.trim() === query), share((word) => word.includes(query))];
  if (partial) return whole ? 2 + whole : 1 + partial;
  entry.text ??= [...entry.examples.map((parts) => parts.slice(0, 3).join("")), ...new Set(entry.labels)]
    .join("\n")
    .toLowerCase();
  return entry.text.includes(query) ? 1 : 0;
}

function filter() {
  const query = search.value.trim().toLowerCase();
  const all = data[kind.value];
  matches = all
    .map((entry) => [query ? relevance(entry, query) : 1, entry])
    .filter(([score]) => score)
    .sort((a, b) => b[0] - a[0] || b[1].rows - a[1].rows)
    .map(([, entry]) => entry);
  byId("count").textContent = `${query ? `${matches.length.toLocaleString("en")} of ` : ""}${counted(all.length, kind.value)}`;
  list.replaceChildren();
  list.scrollTop = 0;
  extend();
}

function extend() {
  const more = matches.slice(list.childElementCount, list.childElementCount + LINES_AT_A_TIME);
  list.append(...more.map((entry) => line(kind.value, entry, percent(entry.rows / data.rows))));
  markCurrent();
}

function markCurrent() {
  for (const link of list.children) link.ariaCurrent = link.hash === location.hash ? "true" : null;
}

// With one coordinate, the rows are stacked in its order.
function scatter(entry, across, up) {
  const xs = entry.axes[across].levels;
  const order = xs.map((_, row) => row).sort((a, b) => xs[a] - xs[b]);
  const ys = entry.axes[up]?.levels ?? xs.map((_, row) => (LEVELS * (order.indexOf(row) + 0.5)) / xs.length);
  const common = entry.tokens.map(([text]) => text);
  const marks = entry.labels.map((label, row) => {
    const [x, y] = [36 + (328 * xs[row]) / LEVELS, 308 - (292 * ys[row]) / LEVELS];
    const text = alone(label);
    const mark = text
      ? element("text", { x, y }, [...text].slice(0, 12).join(""), element("title", {}, text))
      : element("circle", { cx: x, cy: y, r: 2.5 });
    mark.style.fill = COLOURS[common.indexOf(label)] ?? "var(--muted)";
    return mark;
  });
  return element("svg", { viewBox: "0 0 400 320", role: "img", "aria-label": "A sample of the rows" }, ...marks);
}

function drawing(entry) {
  const names = entry.axes.map((axis) => axis.name);
  const choices = ["Across", "Up"].slice(0, names.length).map((label, k) => {
    const choice = element("select", { "aria-label": label }, ...names.map((text) => element("option", {}, text)));
    choice.selectedIndex = k;
    return choice;
  });
  const picture = element("div", {});
  const draw = () => picture.replaceChildren(scatter(entry, ...choices.map((choice) => choice.selectedIndex)));
  for (const choice of choices) choice.addEventListener("change", draw);
  draw();
  return [element("div", { class: "counts" }, ...choices), picture];
}

function example(name, [before, text, after, sequence, position, value]) {
  const marked = element("mark", {}, visible(text));
  const quote = element("span", { dir: "auto" }, visible(before), marked, visible(after));
  const source = `${name === "chart" ? "error" : "value"} ${value} · sequence ${sequence}, position ${position}`;
  return element("div", { class: "example" }, quote, muted(source));
}

function section(title, children) {
  return element("section", {}, element("h3", {}, title), ...(children.length ? children : [muted("None")]));
}

function show() {
  const [, asked, index] = /^#(chart|feature)-(\d+)$/.exec(location.hash) ?? [];
  const [name, entry] = data[asked]?.[index] ? [asked, data[asked][index]] : [kind.value, matches[0]];
  if (!entry) return;
  const counts = entry.tokens.map(([text, count]) => element("span", {}, token(text), muted(percent(count / entry.rows))));
  const neighbours = entry.neighbours.map(([chart, weight]) => line("chart", data.chart[chart], percent(weight)));
  byId("entry").replaceChildren(
    element("h2", {}, `${name === "chart" ? "Chart" : "Feature"} ${entry.index}`),
    muted(`${counted(entry.rows, "row")}, ${percent(entry.rows / data.rows)} of all`),
    element(
      "div",
      { class: "columns" },
      element(
        "div",
        {},
        section("Commonest tokens", counts.length ? [element("div", { class: "counts" }, ...counts)] : []),
        section(name === "chart" ? "Neighbours, by overlap" : "Its rows' charts", neighbours),
      ),
      section(`${counted(entry.labels.length, "row")} at random`, entry.axes.length ? drawing(entry) : []),
    ),
    section("Best examples", entry.examples.map((parts) => example(name, parts))),
  );
  byId("entry").scrollTop = 0;
  markCurrent();
}

document.title = byId("title").textContent = `Atlas of ${data.module || "the model"}`;
kind.hidden = !data.feature.length;
kind.value = location.hash.startsWith("#feature") && data.feature.length ? "feature" : "chart";
kind.addEventListener("change", filter);
search.addEventListener("input", filter);
search.addEventListener("keydown", (event) => event.key === "Enter" && list.firstElementChild?.click());
list.addEventListener("scroll", () => list.scrollTop + 2 * list.clientHeight > list.scrollHeight && extend());
window.addEventListener("hashchange", show);
filter();
show();
