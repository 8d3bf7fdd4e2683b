// A chart's sampled rows, plotted along two axes.

const PLOT_MARGIN = { left: 62, top: 12, right: 14, bottom: 46 };
const N_COLOURS = 6;

/** The `wanted` tokens get the first colours and labels. */
function samplePlot(chart, across, up, wanted) {
  const rows = chart.sampleQuotes.map((quote, number) => ({
    quote,
    token: tokens[chart.sampleLabels[number]],
    across: across.values[number],
    up: up.values[number],
  }));
  const coloured = colouredTokens(rows, wanted);
  const hint =
    "Point at a row to read its text. With the plot in focus, the arrow keys step through the rows.";
  const readout = html("div", { class: "readout", "aria-live": "polite" }, note(hint));
  const ring = svg("circle", { class: "chosen", r: 0 });
  const drawing = svg("svg", { tabindex: 0, role: "img", "aria-label": `${up.name} against ${across.name}` });
  let chosen = null;

  function draw(width, height) {
    const { left, top } = PLOT_MARGIN;
    const area = { left, top, right: width - PLOT_MARGIN.right, bottom: height - PLOT_MARGIN.bottom };
    const [x, y] = [scale(across, area.left, area.right), scale(up, area.bottom, area.top)];
    for (const row of rows) Object.assign(row, { x: x(row.across), y: y(row.up) });
    const point = (row) =>
      svg("circle", { cx: row.x, cy: row.y, r: 3.5, style: colourOf(row.token, coloured) });
    fill(drawing, plotAxes(area, across, x, up, y), rows.map(point), plotLabels(area, rows, coloured), ring);
    if (chosen) choose(chosen);
  }

  function choose(row) {
    chosen = row;
    withAttributes(ring, { cx: row.x, cy: row.y, r: 7 });
    const values = `${across.name}: ${rounded(row.across, 2)}, ${up.name.toLowerCase()}: ${rounded(row.up, 2)}`;
    fill(readout, quoteLine(row.quote), html("div", { class: "note" }, values));
  }

  function chooseNearest(event) {
    const box = drawing.getBoundingClientRect();
    const nearness = (row) => -Math.hypot(box.x + row.x - event.clientX, box.y + row.y - event.clientY);
    choose(descending(rows, nearness)[0]);
  }

  function chooseNext(event) {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    const inOrder = descending(rows, (row) => -row.across);
    choose(inOrder.at(chosen ? (inOrder.indexOf(chosen) + step) % rows.length : 0));
  }

  withAttributes(drawing, {
    onpointermove: chooseNearest,
    onpointerdown: chooseNearest,
    onkeydown: chooseNext,
  });
  return html(
    "figure",
    {},
    frame("plot", drawing, draw),
    html("figcaption", {}, legend(rows, coloured), readout),
  );
}

/** The tokens that get a colour of their own: those that are `wanted`, and then the commonest. */
function colouredTokens(rows, wanted) {
  const sampled = [...new Set(rows.map((row) => row.token))].filter((token) => token.label);
  const count = (token) => rows.filter((row) => row.token === token).length;
  return descending(sampled, (token) => count(token) + rows.length * wanted.includes(token)).slice(
    0,
    N_COLOURS,
  );
}

function colourOf(token, coloured) {
  return coloured.includes(token) ? `color: var(--series-${coloured.indexOf(token)})` : null;
}

function legend(rows, coloured) {
  const item = (token) =>
    html("span", { style: colourOf(token, coloured) }, "● ", html("bdi", {}, tokenText(token)));
  const hasOthers = coloured.length > 0 && rows.some((row) => !coloured.includes(row.token));
  const others = hasOthers && html("span", { class: "muted" }, "● other tokens");
  return html("div", { class: "legend" }, coloured.map(item), others);
}

/** From the axis's values to pixels, with a little room at both ends. */
function scale(axis, from, to) {
  const share = (value) => (axis.high > axis.low ? (value - axis.low) / (axis.high - axis.low) : 0.5);
  return (value) => from + (to - from) * (0.04 + 0.92 * share(value));
}

/** Up to six round numbers along the axis. */
function ticks({ low, high }) {
  if (high === low) return [low];
  const power = 10 ** Math.floor(Math.log10((high - low) / 6));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => (high - low) / size < 6);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, number) => (first + number) * step);
}

function plotAxes(area, across, x, up, y) {
  const text = (kind, anchor, place, content) =>
    svg("text", { class: kind, "text-anchor": anchor, ...place }, content);
  const [middleX, middleY] = [(area.left + area.right) / 2, (area.top + area.bottom) / 2];
  return [
    ticks(across).map((value) => [
      svg("path", { class: "grid", d: `M${x(value)} ${area.top}V${area.bottom}` }),
      text("tick", "middle", { x: x(value), y: area.bottom + 16 }, rounded(value, 5)),
    ]),
    ticks(up).map((value) => [
      svg("path", { class: "grid", d: `M${area.left} ${y(value)}H${area.right}` }),
      text("tick", "end", { x: area.left - 5, y: y(value) + 4 }, rounded(value, 5)),
    ]),
    text("axis-name", "middle", { x: middleX, y: area.bottom + 37 }, across.name),
    text("axis-name", "middle", { transform: `translate(17 ${middleY}) rotate(-90)` }, up.name),
  ];
}

/** One label for each token that there is room for, at the most central of its rows that has room. */
function plotLabels(area, rows, coloured) {
  const labels = new Labels(area);
  for (const row of rows) labels.keepClear(row.x, row.y, 2);
  const sampled = new Set([...coloured, ...rows.map((row) => row.token).filter((token) => token.label)]);
  return [...sampled].map((token) => {
    const own = rows.filter((row) => row.token === token);
    const centrality = (row) => -sum(own.map((other) => Math.hypot(other.x - row.x, other.y - row.y)));
    let label = null;
    for (const row of descending(own, centrality)) {
      label ??= labels.place(shortened(tokenText(token), 16), row.x, row.y, 4);
    }
    return label && withAttributes(label, { style: colourOf(token, coloured) });
  });
}
