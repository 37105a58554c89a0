// Saves a chart as a figure that stands alone, with its title, legend and axis labels, or as its data.

const EXPORT = { width: 640, height: 400, legendRow: 20, legendLine: 15, legendCharacters: 40, maxLegend: 60 };

function download(name, content, type) {
  const link = element("a", { download: name, href: URL.createObjectURL(new Blob([content], { type })) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

const fileName = (title, extension) => `${title.replace(/[^\p{L}\p{N}]+/gu, "_").slice(0, 100)}.${extension}`;

// Text that a spreadsheet would take for a formula gets a quote in front.
function csvText(rows) {
  const cell = (value) => {
    if (typeof value === "number") return value;
    const text = /^\s*[=+\-@]/.test(value) ? `'${value}` : value;
    return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  };
  return rows.map((row) => `${row.map(cell).join()}\r\n`).join("");
}

function standalone(figure, title) {
  const entries = figure.legend.slice(0, EXPORT.maxLegend);
  const names = entries.map((entry) => wrapped(entry.name, EXPORT.legendCharacters));
  const lines = names.flatMap((name) => name.split("\n"));
  const legendWidth = entries.length ? 70 + 7.5 * Math.max(...lines.map((text) => text.length)) : 0;
  const legendHeight = EXPORT.legendRow * names.length + EXPORT.legendLine * (lines.length - names.length);
  const cut = entries.length < figure.legend.length ? [`the legend names the first ${entries.length}`] : [];
  const heading = wrapped(title, 64);
  const caption = wrapped([...figure.notes, ...figure.key, ...cut].join(" · "), 100);
  const top = 22 + 22 * heading.split("\n").length + 15 * caption.split("\n").length;
  const { layout: made } = figure;
  if (figure.yTitle) made.yaxis.title.text = plain(wrapped(figure.yTitle, 44));
  for (const axis of [made.xaxis, made.yaxis]) axis.title.font.size = 13;
  Object.assign(made, {
    width: EXPORT.width + legendWidth,
    height: top + Math.max(EXPORT.height - 70, legendHeight + 80, figure.height ?? 0),
    margin: { l: 64, r: 20, t: top, b: 52 },
    font: { family: "Helvetica, Arial, sans-serif", size: 12, color: LIGHT.ink },
    title: { text: plain(heading), font: { size: 16 }, xref: "paper", x: 0, y: 1, yanchor: "top", pad: { t: 14 } },
    showlegend: entries.length > 0,
    legend: { x: 1.02, y: 1, maxheight: legendHeight + 80 },
  });
  const place = { xref: "paper", yref: "paper", x: 0, y: 1, xanchor: "left", yanchor: "bottom", yshift: 6 };
  const note = { text: plain(caption), ...place, align: "left", showarrow: false, font: { size: 11, color: LIGHT.faint } };
  made.annotations = [...(made.annotations ?? []), note];
  const data = [
    ...figure.data.map((trace) => ({ ...trace, showlegend: false })),
    ...entries.map((entry, i) => ({ ...entry, name: plain(names[i]), x: [null], y: [null], showlegend: true })),
  ];
  return { data, layout: made };
}

async function exportChart(card, format) {
  const name = fileName(card.title, format);
  if (format === "csv") return download(name, csvText(card.figure.table()), "text/csv");
  // Paper is white, whatever the page's theme.
  const figure = standalone(card.build({ ...card.view, theme: LIGHT, isExport: true }), card.title);
  const { width, height } = figure.layout;
  const image = await Plotly.toImage(figure, { format, width, height, scale: format === "png" ? 3 : 1, imageDataOnly: true });
  if (format === "svg") download(name, image, "image/svg+xml");
  else download(name, decode(image, Uint8Array), "image/png");
}

on("click", "ranking", (extension) => download(`ranking.${extension}`, study.ranking[extension], "text/plain"));
