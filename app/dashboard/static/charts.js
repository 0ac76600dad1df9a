// Plotly charts. Plotly interprets markup in series names, so callers must not pass user text as a name.

let plotlyPromise;

function loadPlotly() {
  plotlyPromise ??= new Promise((resolve, reject) => {
    const script = document.createElement("script");
    script.src = "static/plotly/plotly.min.js";
    script.onload = () => resolve(window.Plotly);
    script.onerror = reject;
    document.head.append(script);
  });
  return plotlyPromise;
}

/** Draw `seriesList` in `element`. A series is { name, points: [[x, y], ...], mode }, with a Plotly scatter mode. */
export async function drawChart(element, seriesList, xAxisTitle = "Step") {
  const Plotly = await loadPlotly();
  if (!element.isConnected) return;
  const style = getComputedStyle(element); // The .chart rule in style.css sets these properties to the theme colors.
  const colors = [style.outlineColor, style.caretColor, style.color];
  const axis = { gridcolor: style.borderTopColor, zeroline: false, fixedrange: true, automargin: true };
  const traces = seriesList.map(({ name, points, mode = "lines" }, index) => ({
    name,
    x: points.map(([x]) => x),
    y: points.map(([, y]) => y),
    mode,
    marker: { color: colors[index % colors.length], symbol: index, size: 7 },
    line: { color: colors[index % colors.length], width: 2 },
  }));
  const layout = {
    margin: { t: 10, r: 10, b: 30, l: 30 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: style.color, family: style.fontFamily },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...axis, title: { text: xAxisTitle }, rangemode: "tozero" },
    yaxis: axis,
  };
  Plotly.react(element, traces, layout, { displayModeBar: false, responsive: true });
}
