// Putting the page together, and going between the overview and a run's own page.

const MANY_METRICS = 6; // with more, there is a box to find one
const views = [runsView(), ...(data.summary ? [groupsView()] : [])];
let overviewScroll = 0;

// A filter that is not understood says why, and hides nothing.
function applyFilter() {
  const text = $("#filter").value;
  let complaint = "";
  try {
    state.passing = select(text);
  } catch (error) {
    if (!(error instanceof Complaint)) throw error;
    [state.passing, complaint] = [runs, error.message];
  }
  const nothing = /[<>=]/.test(text)
    ? "No run passes."
    : `No run has “${text.trim()}” in its name, status or settings. A test looks like lr<0.01.`;
  $("#filter").ariaInvalid = Boolean(complaint);
  $("#complaint").textContent = complaint || (state.passing.length ? "" : nothing);
  // Laying out hundreds of rows would slow typing, so those out of sight wait to be wanted.
  $("#rows").scrollTop = 0;
  listRows(rowsInSight());
}

function showView(view) {
  state.view = view;
  for (const each of views) each.button.ariaPressed = each === view;
  $("#measure").hidden = view === views[0];
  showHeadings();
  listRows();
}

// The address names the open run, so that it can be linked to and the back button works.
function showPage() {
  const run = runs.length === 1 ? runs[0] : runs.find(({ link }) => link === location.hash);
  if (!state.opened) overviewScroll = scrollY;
  Object.assign(state, { opened: run ?? null, range: null });
  if (run) showStory(run);
  $("#overview").hidden = Boolean(run);
  $("#opening").hidden = $("#details").hidden = !run;
  $("#back").hidden = !run || runs.length === 1;
  $("#curves").hidden = !(run ? run.curves.size : metrics.length);
  $("#title").textContent = run?.name ?? data.title;
  $("#state").replaceChildren(run ? statusBadge(run.status) : "");
  document.title = `${$("#title").textContent} · steadyrun`;
  chooseCurves();
  drawCharts();
  scrollTo(0, run ? 0 : overviewScroll);
}

$("#made").textContent = `steadyrun report · ${data.made}`;
const problems = [...runs.map((run) => run.problem).filter(Boolean), ...data.notes];
$("#problems").append(...problems.map((problem) => make("li", {}, problem)));
for (const view of views)
  view.button = make("button", { onclick: () => showView(view) }, view.label);
if (data.summary) {
  $("#views").append(...views.map((view) => view.button));
  $("#metric").append(...metrics.map((metric) => make("option", {}, metric)));
  $("#metric").selectedIndex = metrics.indexOf(data.summary.metric);
  $("#way").value = data.summary.way;
}
metrics.forEach(addChart);
$("#find").hidden = metrics.length <= MANY_METRICS;

$("#filter").oninput = applyFilter;
$("#filter").onchange = () => showRows();
$("#rows").onscroll = () => $("#rows").scrollTop && showRows();
$("#metric").onchange = $("#way").onchange = () => listRows();
for (const id of ["#smooth", "#log", "#outliers"]) $(id).oninput = drawCharts;
$("#find").oninput = () => {
  showView(state.view);
  drawCharts();
};
$("#unzoom").onclick = () => zoomTo(null);
matchMedia("(prefers-color-scheme: dark)").onchange = drawCharts;
addEventListener("hashchange", showPage);
addEventListener("pointerdown", hideReadout);
addEventListener("scroll", () => {
  hideReadout();
  drawSoon();
});
history.scrollRestoration = "manual";

showView(views[0]);
showPage();
