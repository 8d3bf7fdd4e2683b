// The part of a chart's view that shows what its coordinates mean: the plot, and the text at each axis's ends.

function coordinatesSection(chart, address) {
  const axes = axesOf(chart);
  const chosen = {
    x: axes.find((axis) => axis.key === address.x) ?? axes[0],
    y: axes.find((axis) => axis.key === address.y) ?? axes[1],
  };
  const wanted = tokensMatching(address.q).whole;
  const body = html("div", {});

  function draw() {
    const ends = html("div", { class: "ends" }, bothEnds(chart, chosen.x), bothEnds(chart, chosen.y));
    fill(body, columns(samplePlot(chart, chosen.x, chosen.y, wanted), ends));
  }

  function choice(name, side) {
    const options = axes.map((axis) => new Option(axis.name, axis.key, false, axis === chosen[side]));
    function onchange(event) {
      chosen[side] = axes[event.target.selectedIndex];
      amendAddress({ x: chosen.x.key, y: chosen.y.key });
      draw();
    }
    return html("label", {}, `${name} `, html("select", { name: side, onchange }, options));
  }

  draw();
  const choices = html("div", { class: "axis-choices" }, choice("Across", "x"), choice("Up", "y"));
  return section("Coordinates", coordinatesExplained(chart, axes), choices, body, endsOfAll(chart, axes));
}

function coordinatesExplained(chart, axes) {
  const nSampled = chart.sampleQuotes.length;
  const rows =
    nSampled < chart.nRows ? `${inFigures(nSampled)} of its rows, drawn at random` : "all its rows";
  const hasContrasts = axes.length > atlas.chartDim + 1;
  return [
    `The chart places each row by ${counted(atlas.chartDim, "coordinate")}. The plot shows ${rows}. `,
    "To see what a coordinate means, compare the rows at its two ends. ",
    "The reconstruction error is how far a row is from the chart's copy of it. ",
    hasContrasts &&
      "The token contrasts are the two directions in which different tokens lie furthest apart.",
  ];
}

/** The `count` lowest (sign -1) or highest (sign 1) sampled rows on the axis. None repeats a text. */
function rowsAtEnd(chart, axis, sign, count) {
  const inOrder = descending(axis.values.keys(), (row) => sign * axis.values[row]);
  const found = new Map();
  for (const row of inOrder.slice(0, Math.ceil(inOrder.length / 2))) {
    const line = quoteLine(chart.sampleQuotes[row]);
    if (!found.has(line.textContent)) found.set(line.textContent, line);
    if (found.size === count) break;
  }
  return [...found.values()];
}

function bothEnds(chart, axis) {
  function end(name, sign) {
    return html("div", {}, html("h3", {}, `${axis.name}, ${name}`), rowsAtEnd(chart, axis, sign, 3));
  }
  return [end("lowest", -1), end("highest", 1)];
}

function endsOfAll(chart, axes) {
  const ends = axes.slice(0, atlas.chartDim).map((axis) => bothEnds(chart, axis));
  const summary = html("summary", {}, "The ends of every coordinate");
  return html("details", {}, summary, html("div", { class: "ends columns even" }, ends));
}
