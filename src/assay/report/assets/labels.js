// Plotly lets labels overlap. This finds each a free place in pixels, off the markers and the line.
// `labels` are {x, y, text}, one for each marker, the most important first. A label lies at most
// `room.reach` pixels from its marker. Returns their offsets, or null if any label has no place.
function placeLabels(labels, line, room) {
  "use strict";
  const { width, height, font, reach } = room;
  const HALF_HEIGHT = 8;
  const BESIDE = 13; // from here on, the pointer to the marker is long enough to be seen
  const ruler = document.createElement("canvas").getContext("2d");
  ruler.font = font;
  const dots = (from, to) => {
    const steps = Math.floor(Math.hypot(to.x - from.x, to.y - from.y) / 5);
    const along = (key, step) => from[key] + ((to[key] - from[key]) * step) / steps;
    return Array.from({ length: steps }, (_, step) => ({ x: along("x", step), y: along("y", step), halfWidth: 0, halfHeight: 0 }));
  };
  const placed = [];
  const taken = [
    ...labels.map(({ x, y }) => ({ x, y, halfWidth: 9, halfHeight: 9 })),
    ...line.slice(1).flatMap((to, index) => dots(line[index], to)),
  ];
  const isFree = (box) =>
    box.x >= box.halfWidth && box.x <= width - box.halfWidth &&
    box.y >= HALF_HEIGHT && box.y <= height - HALF_HEIGHT &&
    taken.every((other) =>
      Math.abs(other.x - box.x) >= other.halfWidth + box.halfWidth ||
      Math.abs(other.y - box.y) >= other.halfHeight + HALF_HEIGHT);
  const distance = (box, { x, y }) =>
    Math.hypot(Math.max(Math.abs(x - box.x) - box.halfWidth, 0), Math.max(Math.abs(y - box.y) - HALF_HEIGHT, 0));
  // A label that is nearer to another marker reads as that one's name.
  const isClear = (box, own) => labels.every((other) => distance(box, other) >= distance(box, own) - 1);

  function place(label, isStrict) {
    const { x, y, text } = label;
    const halfWidth = ruler.measureText(text).width / 2 + 2;
    const inward = Math.min(Math.max(x, halfWidth + 1), width - halfWidth - 1) - x;
    for (let gap = isStrict ? BESIDE : 2 * BESIDE; gap <= (isStrict ? 3 * BESIDE : reach); gap += BESIDE) {
      const [side, rise] = [halfWidth + gap, HALF_HEIGHT + gap];
      const offsets = [[side, 0], [-side, 0], [inward, -rise], [inward, rise]];
      for (let step = gap; step > 0; step -= BESIDE) {
        for (const [across, up] of [[1, -1], [1, 1], [-1, -1], [-1, 1]]) {
          offsets.push([across * (side - 8), up * (HALF_HEIGHT + step)], [across * (halfWidth + step - 8), up * rise]);
        }
      }
      for (const [dx, dy] of offsets) {
        const box = { x: x + dx, y: y + dy, halfWidth, halfHeight: HALF_HEIGHT };
        if (!isFree(box) || (isStrict && !isClear(box, label))) continue;
        // A pointer that runs through another label would seem to be that one's.
        const pointer = room.mayCross ? [] : dots(label, box);
        if (pointer.some((dot) => placed.some((other) => distance(other, dot) === 0))) continue;
        placed.push(box);
        taken.push(box, ...pointer);
        return { dx, dy };
      }
    }
    return null;
  }

  const offsets = [];
  for (const label of labels) {
    offsets.push(place(label, true) ?? place(label, false));
    if (!offsets.at(-1)) return null;
  }
  return offsets;
}
