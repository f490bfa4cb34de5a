"use strict";
// The user's text reaches the page only as textContent. Plotly, which reads markup, gets none.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const MOST_DRAWN = 60;
const state = { view: null, column: null, descending: false, drawn: [], range: null };
const byText = new Intl.Collator(undefined, { numeric: true }).compare;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// The table

function showView(view) {
  Object.assign(state, { view, column: null });
  for (const each of data.views) each.button.setAttribute("aria-pressed", each === view);
  const all = make("input", { type: "checkbox", checked: true, ariaLabel: "Draw all" });
  all.onchange = () => {
    for (const row of visibleRows()) row.box.checked = all.checked;
    drawCharts();
  };
  const headings = view.columns.map(([name, kind], column) =>
    make("th", { className: kind, onclick: () => sortBy(column) }, make("button", {}, name)));
  $("thead").replaceChildren(make("tr", {}, make("th", {}, all), ...headings));
  refresh();
}

function buildRow(view, row, index) {
  row.color = data.colors[index % data.colors.length];
  row.dash = ["solid", "dash", "dashdot"][Math.floor(index / data.colors.length) % 3];
  row.box = make("input", { type: "checkbox", checked: true, ariaLabel: `Draw ${row.name}` });
  row.box.style.accentColor = row.color;
  row.box.onchange = drawCharts;
  const cells = row.cells.map(([text], column) => {
    const [kind, span] = [view.columns[column][1], make("span", {}, text)];
    if (kind === "status") span.dataset.status = text;
    return make("td", { className: kind, title: text }, span);
  });
  row.element = make("tr", { className: row.best ? "best" : "" }, make("td", {}, row.box), ...cells);
  row.element.onmouseenter = () => emphasize(row);
  row.element.onmouseleave = () => emphasize(null);
}

function sortBy(column) {
  Object.assign(state, { column, descending: column === state.column && !state.descending });
  document.querySelectorAll("th").forEach((heading, index) => {
    const order = state.descending ? "descending" : "ascending";
    heading.ariaSort = index === column + 1 ? order : null;
  });
  refresh();
}

// Numbers come before text and empty cells last, in either direction.
function compareRows(a, b) {
  const cells = [a, b].map((row) => row.cells[state.column]);
  const [kindA, kindB] = cells.map(([text, rank]) => (rank !== null ? 0 : text ? 1 : 2));
  const order = kindA === 0 ? cells[0][1] - cells[1][1] : byText(cells[0][0], cells[1][0]);
  return kindA - kindB || (state.descending ? -order : order);
}

// As in --where, a setting comes before a metric, and `lr` finds `optim.lr`.
function findColumn(name) {
  const { columns } = state.view;
  const exact = columns.findIndex(([heading]) => heading.toLowerCase() === name);
  const ending = columns.findIndex(([heading, kind]) =>
    kind === "setting" && heading.toLowerCase().endsWith(`.${name}`));
  const renamed = exact >= 0 && columns[ending]?.[0] === `config.${name}`; // to leave `name` free
  return ending >= 0 && !renamed && columns[exact]?.[1] !== "setting" ? ending : exact;
}

// A word is a test on a column, such as lr<0.01, or else text to find in any cell.
function passes(row, word) {
  const [, name, sign, wanted] = word.match(/^(.+?)(!=|<=|>=|=|<|>)(.+)$/) ?? [];
  const column = name ? findColumn(name) : -1;
  if (column < 0) return row.cells.some(([text]) => text.toLowerCase().includes(word));
  const [text, rank] = row.cells[column];
  const gap = rank === null ? NaN : rank - Number(wanted);
  const equal = gap === 0 || text.toLowerCase() === wanted;
  const results = { "<": gap < 0, "<=": gap <= 0, ">": gap > 0, ">=": gap >= 0 };
  return { "=": equal, "!=": !equal, ...results }[sign];
}

function visibleRows() {
  const words = $("#filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const rows = state.view.rows.filter((row) => words.every((word) => passes(row, word)));
  return state.column === null ? rows : rows.sort(compareRows);
}

function refresh() {
  const rows = visibleRows();
  $("tbody").replaceChildren(...rows.map((row) => row.element));
  $("#count").textContent = `${rows.length} of ${state.view.rows.length} ${state.view.noun}`;
  drawCharts();
}

// The curves

function smoothed(values, weight) {
  let [mean, norm] = [0, 0];
  return values.map((value) => {
    if (value === null) return null;
    norm = weight * norm + 1;
    mean = norm === 1 ? value : mean + (value - mean) / norm; // so that a constant stays level
    return mean;
  });
}

function traces(row, line, weight) {
  const source = (weight && line.means) || line;
  const y = smoothed(source.y, weight ** source.stride);
  const trace = (x, y, rest) => ({ x, y, mode: "lines", hoverinfo: "skip", ...rest });
  const made = [];
  if (line.std) {
    const std = smoothed(line.std, weight ** line.stride);
    const edge = (sign) => y.map((mean, i) => (mean === null ? null : mean + sign * std[i]));
    made.push(trace(line.x, edge(-1), { line: { width: 0 } }));
    made.push(trace(line.x, edge(1), { line: { width: 0 }, fill: "tonexty", fillcolor: `${row.color}26` }));
  } else if (weight) {
    made.push(trace(line.x, line.y, { line: { width: 1, color: `${row.color}26` } }));
  }
  made.push(trace(source.x, y, {
    mode: y.length > 20 ? "lines" : "lines+markers",
    hoverinfo: "none",
    line: { width: 1.6, color: row.color, dash: row.dash },
    marker: { size: 5 },
  }));
  return made;
}

function layout(rows, log) {
  const color = (name) => getComputedStyle(document.body).getPropertyValue(name);
  const axis = { gridcolor: color("--line"), zeroline: false, automargin: true };
  const resume = (row) => (step) => ({
    type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
    line: { color: row.color, width: 1, dash: "dot" },
  });
  return {
    xaxis: { ...axis, ...(state.range && { range: [...state.range] }) },
    yaxis: { ...axis, type: log ? "log" : "linear", fixedrange: true, exponentformat: "e" },
    shapes: rows.flatMap((row) => (row.resumes ?? []).map(resume(row))),
    margin: { l: 44, r: 8, t: 10, b: 28 },
    font: { family: "system-ui, sans-serif", size: 11, color: color("--grey") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    hovermode: "closest",
    showlegend: false,
  };
}

function drawCharts() {
  const chosen = visibleRows().filter((row) => row.box.checked);
  const weight = Number((1 - 10 ** -$("#smooth").value).toFixed(3));
  state.drawn = chosen.slice(0, MOST_DRAWN);
  $("#weight").textContent = weight;
  $("#hint").textContent = chosen.length > MOST_DRAWN
    ? `Drawing the first ${MOST_DRAWN} rows. Sort or filter to see others.`
    : `Drag to zoom, double-click to go back. ${state.view === data.views[0]
      ? "Dotted lines mark resumes." : "Bands are ± 1 standard deviation."}`;
  for (const chart of charts) {
    const pairs = state.drawn.flatMap((row) => row.lines
      .filter((line) => line.metric === chart.metric)
      .flatMap((line) => traces(row, line, weight).map((trace) => [row, trace])));
    chart.owners = pairs.map(([row]) => row);
    const options = { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false };
    const lines = pairs.map(([, trace]) => trace);
    const log = $("#log").checked && lines.some((trace) => trace.y.some((value) => value > 0));
    Plotly.react(chart.plot, lines, layout(state.drawn, log), options);
  }
}

function emphasize(row) {
  const all = !state.drawn.includes(row);
  for (const { plot, owners } of charts.filter((chart) => chart.owners.length)) {
    Plotly.restyle(plot, { opacity: owners.map((owner) => (all || owner === row ? 1 : 0.15)) });
  }
}

function connect(chart) {
  const light = (row) => {
    for (const each of state.drawn) each.element.classList.toggle("lit", each === row);
  };
  chart.plot.on("plotly_hover", ({ points: [point] }) => {
    const row = chart.owners[point.curveNumber];
    const value = Number(point.y.toPrecision(4));
    chart.readout.textContent = `${value} at step ${point.x.toLocaleString()} · ${row.name}`;
    light(row);
  });
  chart.plot.on("plotly_unhover", () => {
    chart.readout.textContent = "";
    light(null);
  });
  chart.plot.on("plotly_relayout", (change) => {
    if (!Object.keys(change).some((key) => key.startsWith("xaxis"))) return;
    state.range = change["xaxis.autorange"] ? null : [...chart.plot.layout.xaxis.range];
    drawCharts();
  });
}

// The page

document.title = `${data.title} · steadyrun`;
$("#title").textContent = data.title;
$("#made").textContent = `steadyrun report · ${data.made}`;
$("#problems").append(...data.problems.map((problem) => make("li", {}, problem)));
const charts = data.metrics.map((metric) => {
  const [plot, readout] = [make("div", { className: "chart" }), make("span", { className: "readout" })];
  const caption = make("figcaption", {}, make("h2", {}, metric), readout);
  $("#charts").append(make("figure", { className: "card" }, caption, plot));
  return { metric, plot, readout, owners: [] };
});
for (const view of data.views) {
  view.rows.forEach((row, index) => buildRow(view, row, index));
  view.button = make("button", { onclick: () => showView(view) }, view.label);
  $("#views").append(view.button);
}
$("#filter").oninput = refresh;
$("#smooth").oninput = $("#log").onchange = drawCharts;
matchMedia("(prefers-color-scheme: dark)").onchange = drawCharts;
showView(data.views[0]);
charts.forEach(connect);
