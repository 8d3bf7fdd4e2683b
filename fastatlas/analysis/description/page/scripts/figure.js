// What the map and the plot share: a frame that redraws itself, and labels that do not overlap.

const LABEL_HEIGHT = 15;
const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `12px ${getComputedStyle(document.documentElement).getPropertyValue("--mono")}`;

/** An element around `drawing`, which calls `draw(width, height)` whenever its size changes. */
function frame(kind, drawing, draw) {
  const node = html("div", { class: `frame ${kind}` }, drawing);
  const observer = new ResizeObserver(() => {
    if (node.isConnected) draw(node.clientWidth, node.clientHeight);
    else observer.disconnect();
  });
  observer.observe(node);
  return node;
}

/** Places labels inside the box `area`, first come first served. A box is {left, top, right, bottom}. */
class Labels {
  constructor(area) {
    this.area = area;
    this.taken = [];
  }

  /** Keeps later labels off the square around a point. */
  keepClear(x, y, radius) {
    this.taken.push({ left: x - radius, top: y - radius, right: x + radius, bottom: y + radius });
  }

  /** A label `gap` pixels from the point, on the first side that has room. Null if none has. */
  place(text, x, y, gap) {
    const width = ruler.measureText(text).width + 4;
    const corners = [
      [x - width / 2, y + gap],
      [x - width / 2, y - gap - LABEL_HEIGHT],
      [x + gap, y - LABEL_HEIGHT / 2],
      [x - gap - width, y - LABEL_HEIGHT / 2],
    ];
    const boxes = corners.map(([left, top]) => ({
      left,
      top,
      right: left + width,
      bottom: top + LABEL_HEIGHT,
    }));
    const box = boxes.find((candidate) => this.isFree(candidate));
    if (!box) return null;
    this.taken.push(box);
    return svg("text", { class: "label", x: box.left + 2, y: box.bottom - 4 }, text);
  }

  isFree(box) {
    const { left, top, right, bottom } = this.area;
    const isInside = box.left >= left && box.top >= top && box.right <= right && box.bottom <= bottom;
    const meets = (other) =>
      box.left < other.right && other.left < box.right && box.top < other.bottom && other.top < box.bottom;
    return isInside && !this.taken.some(meets);
  }
}
