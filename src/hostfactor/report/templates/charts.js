// Vega renders each chart at its width on the page, so that its text has the same size on every screen.
const PNG_SCALE = 3;
// Row labels leave this many pixels for the plot and its color bar, but always get this fraction of the width.
const MIN_PLOT_WIDTH = 240;
const MIN_LABEL_FRACTION = 0.36;
const tooltip = document.getElementById("tooltip");
const sharedValues = JSON.parse(document.getElementById("shared-values").textContent);
const renderedCharts = new Map();  // From a figure element to its Vega view and its width.

function createView(spec, options) {
  const compiledSpec = vega.compile(spec).spec;
  // A truncated axis label needs pointer events for its tooltip, and Vega-Lite has no property that enables them.
  for (const axis of compiledSpec.axes ?? []) {
    if (!axis.labelLimit) continue;
    axis.encode ??= {};
    axis.encode.labels ??= {};
    axis.encode.labels.interactive = true;
  }
  const runtime = vega.parse(compiledSpec, null, { ast: true });
  return new vega.View(runtime, { expr: vega.expressionInterpreter, ...options });
}

function readSpec(figure) {
  const resolveReference = (_, value) => (value?.$ref === undefined ? value : structuredClone(sharedValues[value.$ref]));
  return JSON.parse(figure.querySelector("script").textContent, resolveReference);
}

// Return a promise of the rendering, or undefined if the chart is hidden or already has the required width.
function renderChart(figure) {
  const container = figure.querySelector(".chart");
  const width = Math.floor(container.clientWidth);
  if (!width || renderedCharts.get(figure)?.width === width) return undefined;
  renderedCharts.get(figure)?.view.finalize();

  const autosize = { type: "fit-x", contains: "padding" };
  const spec = { ...readSpec(figure), width, autosize, title: undefined, background: "transparent" };
  // Paper has no tooltips, so there a label may take more of the width.
  const labelFraction = document.body.classList.contains("printing") ? 0.62 : 0.45;
  const overrides = {
    maxLabelWidth: Math.max(Math.min(labelFraction * width, width - MIN_PLOT_WIDTH), MIN_LABEL_FRACTION * width),
    maxRotatedLabelWidth: 110,
    maxLegendLabelWidth: Math.min(0.7 * width, 260),
    legendWidth: 0.6 * width,
  };
  for (const parameter of spec.params) parameter.value = overrides[parameter.name] ?? parameter.value;

  const view = createView(spec, { renderer: "svg", container }).tooltip(() => {});
  view.addEventListener("pointermove", (event, item) => showTooltip(event, getTooltipLines(spec, item)));
  view.addEventListener("pointerout", () => { tooltip.hidden = true; });
  view.addEventListener("click", (event, item) => {
    const sampleFilter = getSampleFilter(spec, item?.datum);
    if (sampleFilter) filterSampleTable(sampleFilter);
    else showTooltip(event, getTooltipLines(spec, item));  // Touch screens have no hover event.
  });
  renderedCharts.set(figure, { view, width });
  return view.runAsync();
}

// Return the [column name, value] pairs that select the samples of a datum, or null if it has none.
function getSampleFilter(spec, datum) {
  if (!document.getElementById("sample-table")) return null;
  if (datum?.filter) return datum.filter;
  const sampleId = spec.usermeta.sampleIds[datum?.sample];
  return sampleId === undefined ? null : [["sample", sampleId]];
}

function formatSignificant(number) {
  return number.toLocaleString("en", { maximumSignificantDigits: 3 });
}

function getTooltipLines(spec, item) {
  if (item?.tooltip) return [item.tooltip];
  const { datum, mark } = item ?? {};
  if (mark?.role === "axis-label") return [item.text];
  if (mark?.role !== "mark" || mark.marktype === "text") return [];

  const seriesLabel = spec.params.find(({ name }) => name === "seriesLabels").value[datum.series];
  if (mark.marktype === "line") return seriesLabel ? [seriesLabel] : [];

  const sampleId = spec.usermeta.sampleIds[datum.sample];
  const isHeatmapCell = typeof datum.value === "number";
  const lines = [sampleId, seriesLabel];
  for (const channel of ["x", "y"]) {
    const { categories, isPercent } = spec.usermeta[channel];
    const title = spec.encoding[channel].axis.title;
    const coordinate = datum[channel];
    if (categories) {
      const repeatsSampleId = channel === "x" && sampleId;
      if (!repeatsSampleId) lines.push(`${title}: ${categories[Math.round(coordinate)]}`);
    } else if (!isHeatmapCell) {
      lines.push(`${title}: ${isPercent ? `${formatSignificant(100 * coordinate)}%` : formatSignificant(coordinate)}`);
    }
  }
  if (isHeatmapCell) lines.push(`${spec.usermeta.valueName}: ${formatSignificant(datum.tooltipValue ?? datum.value)}`);
  if (getSampleFilter(spec, datum)) lines.push("Click for the table of samples");
  return lines.filter(Boolean);
}

function showTooltip(event, lines) {
  tooltip.textContent = lines.join("\n");
  tooltip.hidden = !lines.length;
  if (tooltip.hidden) return;
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - 4;
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 14, maxLeft))}px`;
  tooltip.style.top = `${Math.max(0, event.clientY - tooltip.offsetHeight - 10)}px`;
}

async function renderPng(view) {
  const canvas = await view.toCanvas(PNG_SCALE);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

// The chart is rendered again, with its title, whole names and a white background, whatever the screen and theme.
async function saveChart(figure, format) {
  const spec = readSpec(figure);
  const view = createView(spec, { renderer: "none" });
  const content = format === "svg" ? await view.toSVG() : await renderPng(view);
  downloadFile(spec.title, format, content);
  view.finalize();
}
