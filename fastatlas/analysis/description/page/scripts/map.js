// The map of the nerve: a node for each chart that has rows, and lines for its strongest overlaps.

const MAP_MARGIN = { x: 42, y: 30 };
const N_DRAWN_OVERLAPS = 2; // of each chart. More hide the labels
const MOST_LABELS = 400; // that are tried. More would slow the dragging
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
    const edges = svg("path", { class: "edges", d: edgePath(camera, liveCharts, N_DRAWN_OVERLAPS) });
    fill(drawing, edges, chosenEdges, mapNodes(camera, highlighted, chosen));
    showOverlaps(chosen);
  }

  function showOverlaps(chart) {
    chosenEdges.setAttribute("d", edgePath(camera, chart ? [chart] : [], Infinity));
  }

  drawing.addEventListener("pointerover", (event) => {
    const chart = charts[event.target.closest("[data-chart]")?.dataset.chart];
    showOverlaps(chart ?? chosen);
    fill(readout, chart ? chartInBrief(chart) : note(caption));
  });
  node.append(zoomButtons(camera, draw));
  moveByPointer(drawing, camera, draw);
  return html("figure", {}, node, html("figcaption", {}, readout));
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

/** Lines from each of the charts to its first `count` neighbours. */
function edgePath(camera, from, count) {
  const point = (chart) => onScreen(camera, chart).map(Math.round).join(" ");
  const lines = from.flatMap((chart) => {
    const others = chart.neighbours.filter((neighbour) => neighbour.chart.nRows).slice(0, count);
    return others.map((neighbour) => `M${point(chart)}L${point(neighbour.chart)}`);
  });
  return lines.join("");
}

/** The nodes in view. The larger charts get their labels first, and are drawn on top. */
function mapNodes(camera, highlighted, chosen) {
  const [width, height] = mapSize(camera);
  const evenRadius = Math.min(Math.sqrt((width * height) / liveCharts.length) / 9, 8);
  const isLabelled = new Set(highlighted ?? liveCharts);
  const nodes = [...new Set([...isLabelled, ...liveCharts])]
    .map((chart) => {
      const [x, y] = onScreen(camera, chart);
      const size = Math.sqrt((chart.nRows * liveCharts.length) / atlas.nRows);
      const radius = Math.max(
        evenRadius * Math.min(size, 2.5),
        highlighted && isLabelled.has(chart) ? 4 : 1.5,
      );
      return { chart, x, y, radius };
    })
    .filter(({ x, y }) => x > 0 && y > 0 && x < camera.width && y < camera.height);

  const labels = new Labels({ left: 0, top: 0, right: camera.width, bottom: camera.height });
  const labelled = nodes.filter(({ chart }) => isLabelled.has(chart)).slice(0, MOST_LABELS);
  for (const { x, y, radius } of labelled) if (radius >= 4) labels.keepClear(x, y, radius - 1);
  for (const node of labelled) {
    const { chart, x, y, radius } = node;
    const texts = highlighted ? [`${chart.index}`] : mapLabels(chart);
    for (const text of texts) node.label ??= labels.place(text, x, y, radius + 1);
  }

  return nodes.reverse().map(({ chart, x, y, radius, label }) => {
    const kind = chart === chosen ? "chosen" : isLabelled.has(chart) ? null : "faded";
    const attributes = { href: addressOfEntry(chart), class: kind, tabindex: -1, "data-chart": chart.index };
    return svg("a", attributes, svg("circle", { cx: x, cy: y, r: radius }), label);
  });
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
