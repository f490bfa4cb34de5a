// The values under the pointer. They are shown beside the chart, and above everything else.

const MOST_READ = [8, 5, 3]; // curves; fewer where more would cover the chart
const REACH = 8; // in pixels: how near a point or a mark must be to be the one that is meant

// A series' logged point that is nearest to the pointer. With a `reach`, a spike beside it counts.
function readingOf(frame, series, pointer, reach) {
  const line = series.logged ?? series;
  const [first, end] = within(
    line,
    [-reach, reach].map((by) => frame.toStep(pointer.x + by)),
  );
  const readings = [];
  for (let i = Math.max(first - 1, 0); i < Math.min(end + 1, line.x.length); i++) {
    const [step, value] = [line.x[i], line.y[i]];
    const onLine = Number.isFinite(value) ? valueAt(series, Math.max(step, series.x[0])) : value;
    const [x, y] = [frame.toX(step), frame.toY(onLine)];
    const [aside, above] = [x - pointer.x, (Number.isNaN(y) ? NAN_LANE / 2 : y) - pointer.y];
    const cost = Math.abs(aside) + (reach && Math.abs(above) / 25);
    const away = Math.hypot(aside, above);
    readings.push({ series, step, value, onLine, std: series.std?.[i], x, y, cost, away });
  }
  return readings.reduce((a, b) => (b.cost < a.cost ? b : a));
}

// The reading of the curve that is meant, and then those of the others at its step, by nearness.
function readingsAt({ frame, series: allSeries }, pointer) {
  const away = (reading) => {
    if (reading.series.row === state.pinned) return -1;
    // On a sparse curve, the pointer may be on the line and yet far from every point.
    const above = frame.toY(valueAt(reading.series, frame.toStep(pointer.x))) - pointer.y;
    return Math.abs(above) < reading.away ? Math.abs(above) : reading.away;
  };
  const [nearest, ...others] = allSeries
    .map((series) => readingOf(frame, series, pointer, REACH))
    .sort((a, b) => away(a) - away(b));
  const there = { x: nearest.x, y: pointer.y };
  return [nearest, ...others.map(({ series }) => readingOf(frame, series, there, 0))];
}

function showReadout(chart, pointer) {
  const readings = readingsAt(chart, pointer);
  const [nearest] = readings;
  const { frame } = chart;
  const isNear = ({ step, end = step }) =>
    frame.toX(step) - REACH < pointer.x && pointer.x < frame.toX(end) + REACH;
  const notes = nearest.series.row.marks.filter(isNear).map((mark) => mark.text);
  if (nearest.series.isSmoothed) notes.push(smoothingNote());
  for (const most of MOST_READ) {
    const others =
      readings.length > most ? [`the nearest ${most} of ${readings.length} curves`] : [];
    $("#readout").replaceChildren(
      make("h3", {}, chart.metric),
      readoutTable(readings.slice(0, most), nearest),
      make("p", {}, [...notes, ...others].join(" · ")),
    );
    if (placeReadout(chart.plot.getBoundingClientRect(), pointer)) break;
  }
  emphasize(nearest.series.row, chart);
  paintPointer(chart, nearest, readings.slice(0, $("#readout table").rows.length - 1));
}

function smoothingNote() {
  const weight = smoothingWeight();
  return weight ? `smoothed with weight ${weight}` : "smoothed over short stretches of a long run";
}

function readoutTable(readings, nearest) {
  const number = (key) => (reading) => formatNumber(reading[key], 5);
  const columns = nearest.series.std
    ? { mean: number("value"), std: number("std") }
    : { ...(nearest.series.isSmoothed && { smoothed: number("onLine") }), value: number("value") };
  columns.step = ({ step }) => formatStep(step);
  const level = ({ onLine }) => (Number.isNaN(onLine) ? Infinity : onLine);
  const rows = [...readings]
    .sort((a, b) => level(b) - level(a) || 0)
    .map((reading) => {
      const { color, label } = reading.series.row;
      return make(
        "tr",
        { className: reading === nearest ? "nearest" : "" },
        make("td", {}, make("div", {}, swatch(color), wrappable(label))),
        ...Object.values(columns).map((text) => make("td", {}, text(reading))),
      );
    });
  const headings = ["", ...Object.keys(columns)].map((heading) => make("th", {}, heading));
  return make("table", {}, make("tr", {}, ...headings), ...rows);
}

// Below the chart or above it. Returns false if there is room only on it, beside the pointer.
function placeReadout(plot, pointer) {
  const readout = Object.assign($("#readout"), { hidden: false });
  const [{ offsetWidth, offsetHeight }, screen] = [readout, document.documentElement];
  const [x, y] = [plot.left + pointer.x, plot.top + pointer.y];
  const fits = (top) => top >= 4 && top + offsetHeight <= screen.clientHeight - 4;
  const tops = [plot.bottom + 2, plot.top - offsetHeight - 2, y + 24, y - 24 - offsetHeight];
  const left = clamp(x - offsetWidth / 2, 4, screen.clientWidth - offsetWidth - 4);
  readout.style.translate = `${Math.round(left)}px ${Math.round(tops.find(fits) ?? 4)}px`;
  return tops.slice(0, 2).some(fits);
}

function paintPointer({ frame, overlay }, nearest, readings) {
  const pen = overlay.getContext("2d");
  const isInside = ({ x }) => frame.left - 1 <= x && x <= frame.right + 1;
  pen.fillStyle = `${themed("grey")}90`;
  if (isInside(nearest))
    pen.fillRect(Math.round(nearest.x), frame.top, 1, frame.bottom - frame.top);
  for (const reading of readings.filter(isInside).reverse()) {
    const radius = reading === nearest ? 4 : 2.5;
    pen.fillStyle = themed("card");
    dot(pen, reading.x, reading.y, radius + 1.5);
    pen.fillStyle = reading.series.row.color;
    dot(pen, reading.x, reading.y, radius);
  }
}

function hideReadout() {
  if ($("#readout").hidden) return;
  $("#readout").hidden = true;
  emphasize(null);
}
