// The map of the nerve: a node for each chart that has rows, and lines for its strongest overlaps.

const MAP_MARGIN = { x: 42, y: 30 };
const N_DRAWN_OVERLAPS = 2; // of each chart. More hide the labels
// The charts in view that get a link, a label and lines. The rest are only dots, which are quick to draw.
const MOST_DETAILED = 400;
const LONGEST_LABEL = 13; // characters
const LARGEST_ZOOM = 64;

/** If `highlighted` lists charts, only those are labelled, by number. The overlaps of `chosen` stand out. */
function nerveMap({ highlighted = null, chosen = null, caption }) {
  const camera = { zoom: 1, x: 0.5, y: 0.5, width: 0, height: 0 };
  const chosenEdges = svg("path", { class: "edges chosen" });
  const readout = html("div", { class: "readout" }, note(caption));
  const drawing = svg("svg", { role: "img", "aria-label": "Map of the charts and their overlaps" });
  const node = frame(highlighted ? "map small" : "map", drawing, (width, height) => {
    Object.assign(camera, { width, height });
    draw();
  });

  function draw() {
    node.classList.toggle("zoomed", camera.zoom > 1);
    const inView = nodesInView(camera, highlighted ?? []);
    const [detailed, rest] = [inView.slice(0, MOST_DETAILED), inView.slice(MOST_DETAILED)];
    addLabels(camera, detailed, highlighted !== null);
    const lines = detailed.flatMap(({ chart }) => overlapLines(camera, chart, N_DRAWN_OVERLAPS));
    const dots = rest.map(({ x, y }) => `M${x.toFixed(1)} ${y.toFixed(1)}h0`).join("");
    fill(
      drawing,
      svg("path", { class: "edges", d: linesPath(lines) }),
      svg("path", { class: "dots", d: dots }),
      chosenEdges,
      detailed.reverse().map((shown) => nodeLink(shown, chosen)),
    );
    showOverlaps(chosen);
  }

  function showOverlaps(chart) {
    chosenEdges.setAttribute("d", chart ? linesPath(overlapLines(camera, chart, Infinity)) : "");
  }

  drawing.addEventListener("pointerover", (event) => {
    const chart = charts[event.target.closest("[data-chart]")?.dataset.chart];
    showOverlaps(chart ?? chosen);
    fill(readout, chart ? chartInBrief(chart) : note(caption));
  });
  moveByPointer(drawing, camera, draw);
  const below = html("figcaption", { class: "with-zoom" }, readout, zoomButtons(camera, draw));
  return html("figure", {}, node, below);
}

function chartInBrief(chart) {
  const share = `: ${percent(chart.nRows / atlas.nRows)} of all rows `;
  return [html("b", {}, entryName(chart)), share, tokenChips(leadingTokens(chart, 5))];
}

/** How many pixels the map's whole width and height take. */
function mapSize(camera) {
  return [(camera.width - 2 * MAP_MARGIN.x) * camera.zoom, (camera.height - 2 * MAP_MARGIN.y) * camera.zoom];
}

function onScreen(camera, chart) {
  const [width, height] = mapSize(camera);
  const [x, y] = chart.position;
  return [camera.width / 2 + (x - camera.x) * width, camera.height / 2 + (y - camera.y) * height];
}

/** The two ends of each line from the chart to its first `count` neighbours. */
function overlapLines(camera, chart, count) {
  const others = chart.neighbours.filter((neighbour) => neighbour.chart.nRows).slice(0, count);
  return others.map((neighbour) => [onScreen(camera, chart), onScreen(camera, neighbour.chart)]);
}

function linesPath(lines) {
  return lines.map((ends) => `M${ends.flat().map(Math.round).join(" ")}`).join("");
}

/** The highlighted charts come first, and then the largest. A node's area grows with its rows. */
function nodesInView(camera, highlighted) {
  const [width, height] = mapSize(camera);
  const averageRadius = Math.min(Math.sqrt((width * height) / liveCharts.length) / 9, 8);
  const ordered = [...new Set([...highlighted, ...liveCharts])];
  const nodes = ordered.map((chart, rank) => {
    const [x, y] = onScreen(camera, chart);
    const isHighlighted = rank < highlighted.length;
    const size = Math.min(Math.sqrt((chart.nRows * liveCharts.length) / atlas.nRows), 2.5);
    const radius = Math.max(averageRadius * size, isHighlighted ? 4 : 2.5);
    return { chart, x, y, radius, isHighlighted };
  });
  return nodes.filter(({ x, y }) => x > 0 && y > 0 && x < camera.width && y < camera.height);
}

/** Gives a `label` to each node that has room for one. With `byNumber`, only the highlighted ones get one. */
function addLabels(camera, nodes, byNumber) {
  const labels = new Labels({ left: 0, top: 0, right: camera.width, bottom: camera.height });
  const wanted = byNumber ? nodes.filter((node) => node.isHighlighted) : nodes;
  // Labels may cover small nodes. Otherwise a crowded map would have none.
  for (const { x, y, radius } of wanted) if (radius >= 4) labels.keepClear(x, y, radius - 1);
  for (const node of wanted) {
    const texts = byNumber ? [`${node.chart.index}`] : mapLabels(node.chart);
    for (const text of texts) node.label ??= labels.place(text, node.x, node.y, node.radius + 1);
  }
}

function nodeLink({ chart, x, y, radius, label, isHighlighted }, chosen) {
  const kind = chart === chosen ? "chosen" : isHighlighted ? "highlighted" : null;
  const attributes = { href: addressOfEntry(chart), class: kind, tabindex: -1, "data-chart": chart.index };
  return svg("a", attributes, svg("circle", { cx: x, cy: y, r: radius }), label);
}

/** The labels to try for a chart, in order: its two commonest tokens if they are short, and then the first. */
function mapLabels(chart) {
  if (!chart.pairs.length || !atlas.hasTokenizer) return [`${chart.index}`];
  const texts = leadingTokens(chart, 2).map(tokenText);
  const [both, first] = [texts.join(" "), shortened(texts[0], LONGEST_LABEL)];
  return both.length <= LONGEST_LABEL ? [both, first] : [first];
}

/** Multiplies the zoom by `factor`, and moves the map by so many pixels, as far as its edges allow. */
function moveCamera(camera, factor, right = 0, down = 0) {
  camera.zoom = Math.min(Math.max(camera.zoom * factor, 1), LARGEST_ZOOM);
  const [width, height] = mapSize(camera);
  const inside = (centre) => Math.min(Math.max(centre, 0.5 / camera.zoom), 1 - 0.5 / camera.zoom);
  camera.x = inside(camera.x - right / width);
  camera.y = inside(camera.y - down / height);
}

function zoomButtons(camera, draw) {
  function button(sign, name, factor) {
    const onclick = () => {
      moveCamera(camera, factor);
      draw();
    };
    return html("button", { "aria-label": name, title: name, onclick }, sign);
  }
  return html("div", { class: "zoom" }, button("+", "Zoom in", 2), button("−", "Zoom out", 1 / 2));
}

/** Dragging moves the map, and a double click zooms in on its place. */
function moveByPointer(drawing, camera, draw) {
  let last = null;
  drawing.addEventListener("pointerdown", (event) => (last = event));
  drawing.addEventListener("pointermove", (event) => {
    if (!last || !event.buttons || camera.zoom === 1) return;
    const [right, down] = [event.clientX - last.clientX, event.clientY - last.clientY];
    if (Math.hypot(right, down) < 4) return; // a click may wobble
    drawing.setPointerCapture(event.pointerId);
    last = event;
    moveCamera(camera, 1, right, down);
    draw();
  });
  drawing.addEventListener("dblclick", (event) => {
    if (camera.zoom === LARGEST_ZOOM) return;
    const box = drawing.getBoundingClientRect();
    moveCamera(camera, 2, box.x + box.width / 2 - event.clientX, box.y + box.height / 2 - event.clientY);
    draw();
  });
}
