// A mouse hovers to read and drags to zoom. A finger taps to read, and two pinch to zoom; a swipe
// up or down stays the browser's, and scrolls the page.

const SHORTEST_DRAG = 6; // in pixels
const NARROWEST = 2; // in steps

function zoomTo(range) {
  if (range && range[1] - range[0] < NARROWEST) return;
  state.range = range;
  drawCharts();
}

function connectGestures(chart) {
  const { plot } = chart;
  const down = new Map(); // by pointer: where it came down, the step there, and where it is now
  const place = (event) => {
    const { left, top } = plot.getBoundingClientRect();
    const x = clamp(event.clientX - left, chart.frame.left, chart.frame.right);
    return { x, y: event.clientY - top };
  };
  const isDrag = (event, held) =>
    event.pointerType === "mouse" && held && Math.abs(held.x - held.from) >= SHORTEST_DRAG;

  plot.onpointerdown = (event) => {
    if (!chart.frame || event.button) return;
    const { x } = place(event);
    down.set(event.pointerId, { from: x, x, step: chart.frame.toStep(x) });
    plot.setPointerCapture(event.pointerId);
  };
  plot.onpointermove = (event) => {
    if (!chart.frame) return;
    const [pointer, held] = [place(event), down.get(event.pointerId)];
    if (held) held.x = pointer.x;
    if (down.size === 2) pinch(chart, ...down.values());
    else if (isDrag(event, held)) paintSelection(chart, held.from, held.x);
    else if (held || event.pointerType !== "touch") showReadout(chart, pointer);
  };
  plot.onpointerup = (event) => {
    const [held, isAlone] = [down.get(event.pointerId), down.size === 1];
    down.clear();
    if (isDrag(event, held)) zoomTo([held.step, chart.frame.toStep(held.x)].sort((a, b) => a - b));
    else if (held && isAlone) showReadout(chart, place(event));
  };
  plot.onpointercancel = () => {
    down.clear();
    hideReadout();
  };
  plot.onpointerleave = (event) => event.pointerType === "mouse" && hideReadout();
  plot.ondblclick = () => zoomTo(null);
}

// Each finger keeps the step that it came down on.
function pinch({ frame }, a, b) {
  const perPixel = (b.step - a.step) / (b.x - a.x);
  if (!(perPixel > 0 && perPixel < Infinity)) return;
  const whole = wholeRange();
  const range = [frame.left, frame.right].map((x) =>
    clamp(a.step + (x - a.x) * perPixel, ...whole),
  );
  zoomTo(same(range, whole) ? null : range);
}

function paintSelection({ overlay, frame }, from, to) {
  hideReadout();
  const pen = penFor(overlay, frame);
  pen.fillStyle = `${themed("accent")}30`;
  pen.fillRect(from, frame.top, to - from, frame.bottom - frame.top);
}
