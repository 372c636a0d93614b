// The search. It shows each gene's networks, weights and values in each group of samples, and each term's networks.
const MAX_GENE_CHARTS = 6;
let searchIndexPromise;

function normalizeName(name) {
  return name.trim().toLowerCase();
}

async function loadSearchIndex() {
  const encoded = document.getElementById("search-index").textContent;
  const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const index = await new Response(stream).json();

  // A name also matches without its view prefix and its Ensembl version: TP53 matches mutations:TP53.
  const removePrefix = (name) => name.slice(index.viewPrefixes.find((prefix) => name.startsWith(prefix))?.length ?? 0);
  const getKeys = (name) => [name, removePrefix(name), removePrefix(name).replace(/^(ENS\w+)\.\d+$/, "$1")].map(normalizeName);
  const mapKeysToGenes = (listKeys) => {
    const genesByKey = new Map();
    for (const gene of index.ids.keys()) {
      for (const key of new Set(listKeys(gene))) genesByKey.set(key, [...(genesByKey.get(key) ?? []), gene]);
    }
    genesByKey.delete("");
    return genesByKey;
  };
  index.simpleNames = index.symbols.map((symbol) => simplifyName(removePrefix(symbol)));
  index.genesByKey = mapKeysToGenes((gene) => [index.ids[gene], index.symbols[gene]].flatMap(getKeys));
  index.genesByVariant = mapKeysToGenes((gene) => [index.simpleNames[gene], ...index.aliases[gene].split(" ").map(simplifyName)]);
  index.correlationByGene = new Map(index.correlations.genes.map((gene, row) => {
    return [gene, { factor: index.correlations.factors[row], r: index.correlations.values[row] / 100 }];
  }));
  index.membershipsByGene = index.ids.map(() => []);
  const { genes, factors, directions } = index.memberships;
  genes.forEach((gene, row) => {
    index.membershipsByGene[gene].push({ factor: factors[row], direction: directions[row] });
  });
  index.unmodeledKeys = new Set(index.unmodeledGenes.flatMap(getKeys));
  index.referenceKeys = new Set(index.referenceGenes.flatMap(getKeys));
  return index;
}

// Names may contain commas and spaces, so text is split at them only if it is not itself a name in the index.
function parseGeneNames(text, isIndexed) {
  const stripQuotes = (name) => name.replace(/^["']|["']$/g, "");
  const cells = text.split(/[\n\r\t]+/).flatMap((cell) => (isIndexed(cell) ? [cell] : cell.split(/[,;]+/)));
  const names = cells.flatMap((cell) => (isIndexed(cell) ? [cell] : cell.split(/\s+/).map(stripQuotes)));
  return [...new Set(names.map((name) => name.trim()).filter(Boolean))];
}

// A name is read as a variant or an alias only if the data have no gene of that name.
function findGenes(index, name) {
  const key = normalizeName(name);
  const isUnmodeled = index.unmodeledKeys.has(key) || index.referenceKeys.has(key);
  return index.genesByKey.get(key) ?? (isUnmodeled ? [] : index.genesByVariant.get(simplifyName(name)) ?? []);
}

async function searchGenes(text) {
  searchIndexPromise ??= loadSearchIndex();
  const index = await searchIndexPromise;
  const isIndexed = (name) => findGenes(index, name).length > 0;
  const isExact = (name) => index.genesByKey.has(normalizeName(name));
  const isPhrase = !/[\n\t]/.test(text.trim());
  const termRows = isPhrase ? findTermRows(index, text) : [];
  let names = parseGeneNames(text, isIndexed);
  // The words of a term are not looked up singly, because many, such as "to", are also aliases of genes.
  if (termRows.length && !names.every(isExact)) names = [text.trim()];
  const results = document.getElementById("search-results");
  results.replaceChildren();
  results.hidden = !names.length;
  if (results.hidden) return;

  const genes = [...new Set(names.flatMap((name) => findGenes(index, name)))];
  appendElement(results, "h2", { textContent: genes.length || !termRows.length ? "Your genes" : "Your terms" });
  for (const name of names.filter((name) => isIndexed(name) && !isExact(name))) {
    const symbols = new Set(findGenes(index, name).map((gene) => index.symbols[gene]));
    appendElement(results, "p", { textContent: `${name} is read as ${[...symbols].join(" and ")}.` });
  }
  appendUnmatchedNames(results, index, names.filter((name) => !isIndexed(name)), termRows.length > 0);
  if (isPhrase && !isExact(text) && (names.length === 1 || !genes.length)) appendSuggestions(results, index, text, genes);
  if (genes.length && genes.length <= MAX_GENE_CHARTS) {
    for (const gene of genes) appendGeneDescription(results, index, gene);
    const charts = appendElement(results, "div", { className: "charts" });
    for (const gene of genes) appendGeneChart(charts, index, gene);
  }
  if (genes.length) appendGeneTable(results, index, genes);
  if (termRows.length) appendTermTable(results, index, termRows);
  renderVisibleContent();
}

function appendUnmatchedNames(parent, index, unmatchedNames, isTerm) {
  const namesByReason = Map.groupBy(unmatchedNames, (name) => {
    const key = normalizeName(name);
    if (index.referenceKeys.has(key)) return "is a reference gene of the panel";
    if (index.unmodeledKeys.has(key)) return `was measured, but ${index.unmodeledReason}`;
    return isTerm ? "is not a gene of the data, but is in these terms" : "is not in the data under that name";
  });
  for (const [reason, names] of namesByReason) {
    const textContent = names.length > 1 ? `${names.join(", ")}: each ${reason}.` : `${names[0]} ${reason}.`;
    appendElement(parent, "p", { textContent });
  }
}

function appendSuggestions(parent, index, query, matchedGenes) {
  const suggestions = suggestSymbols(index, query).filter((symbol) => matchedGenes.every((gene) => index.symbols[gene] !== symbol));
  if (!suggestions.length) return;
  const paragraph = appendElement(parent, "p", { className: "suggestions", textContent: "Genes with similar names: " });
  for (const symbol of suggestions.slice(0, MAX_SUGGESTIONS)) {
    appendElement(paragraph, "button", { textContent: symbol }).dataset.query = symbol;
    paragraph.append(" ");
  }
  if (suggestions.length > MAX_SUGGESTIONS) paragraph.append(`and ${suggestions.length - MAX_SUGGESTIONS} more`);
}

function appendNetworkLink(parent, index, factor) {
  appendElement(parent, "a", { href: `#factor_${factor + 1}`, textContent: `network ${index.networkLabels[factor]}` });
}

function formatGeneName(index, gene) {
  const symbol = index.symbols[gene];
  return symbol === index.ids[gene] ? symbol : `${symbol} (${index.ids[gene]})`;
}

function getUnit(index, gene) {
  const isDiscrete = index.discreteRanges.some(([start, stop]) => start <= gene && gene < stop);
  return isDiscrete ? "value" : "log value";
}

function formatGroupName(index, group) {
  const hasOtherOutcomes = index.groups.some(({ outcome }) => outcome !== group.outcome);
  return hasOtherOutcomes ? `${group.outcome}: ${group.name}` : group.name;
}

// The index stores statistics as integer hundredths, and null where a gene was not measured in the group.
function getStatistic(group, name, gene) {
  const hundredths = group.statistics[name][gene];
  return hundredths === null ? null : hundredths / 100;
}

function getMeasuredGroups(index, gene) {
  return index.groups.filter((group) => getStatistic(group, "mean", gene) !== null);
}

function appendGeneDescription(parent, index, gene) {
  const paragraph = appendElement(parent, "p");
  const memberships = index.membershipsByGene[gene];
  appendElement(paragraph, "b", { textContent: formatGeneName(index, gene) });
  const correlation = index.correlationByGene.get(gene);
  if (memberships.length) paragraph.append(" is in ");
  else if (index.networkLabels.length) paragraph.append(correlation ? " is not among any network's listed genes" : " is in no network");
  memberships.forEach(({ factor, direction }, position) => {
    if (position > 0) paragraph.append("; ");
    appendNetworkLink(paragraph, index, factor);
    paragraph.append(` (${direction})`);
  });
  paragraph.append(".");
  if (correlation) {
    paragraph.append(" It correlates most with ");
    appendNetworkLink(paragraph, index, correlation.factor);
    paragraph.append(` (r = ${correlation.r.toFixed(2)}).`);
  }

  for (const [outcome, groups] of Map.groupBy(getMeasuredGroups(index, gene), (group) => group.outcome)) {
    const means = groups.map((group) => ({ name: group.name, mean: getStatistic(group, "mean", gene) }));
    means.sort((a, b) => b.mean - a.mean);
    const highest = means[0];
    const lowest = means.at(-1);
    if (highest.mean === lowest.mean) continue;
    const comparison = `${highest.mean} for “${highest.name}” and ${lowest.mean} for “${lowest.name}”`;
    paragraph.append(` By ${outcome}, its mean ${getUnit(index, gene)} is ${comparison}.`);
  }
}

// Build a box plot without whiskers, with the configuration of the report's other charts.
function buildGeneSpec(index, gene, templateSpec) {
  const values = getMeasuredGroups(index, gene).map((group) => {
    const row = { group: `${formatGroupName(index, group)} (${group.sampleCounts[gene]})` };
    for (const name of Object.keys(group.statistics)) row[name] = getStatistic(group, name, gene);
    row.tooltip = `${row.group}\nmean ${row.mean}\nmedian ${row.median}\nquartiles ${row.lowerQuartile} to ${row.upperQuartile}`;
    return row;
  });
  const axisTitle = getUnit(index, gene).replace(/^./, (letter) => letter.toUpperCase());
  const encodeX = (field) => ({ field, type: "quantitative", scale: { zero: false }, axis: { title: axisTitle, tickCount: 5 } });
  return {
    title: `Values of ${formatGeneName(index, gene)}`,
    width: 430,
    height: Math.max(26 * values.length, 60),
    config: templateSpec.config,
    params: ["maxLabelWidth", "maxLegendLabelWidth"].map((name) => ({ name, value: 0 })),
    data: { values },
    usermeta: { sampleIds: [] },
    encoding: {
      y: { field: "group", sort: null, axis: { title: "Samples", labelLimit: { expr: "maxLabelWidth" } } },
      tooltip: { field: "tooltip" },
    },
    layer: [
      { mark: { type: "bar", color: "#56b4e9", height: 14 }, encoding: { x: encodeX("lowerQuartile"), x2: { field: "upperQuartile" } } },
      { mark: { type: "tick", color: "#1c2733", thickness: 2, size: 18, opacity: 1 }, encoding: { x: encodeX("median") } },
      { mark: { type: "circle", color: "#d55e00", size: 50, opacity: 1 }, encoding: { x: encodeX("mean") } },
    ],
  };
}

function appendGeneChart(parent, index, gene) {
  const template = document.querySelector("section:not(#search-results) figure");
  if (!template || !getMeasuredGroups(index, gene).length) return;
  const spec = buildGeneSpec(index, gene, readSpec(template));
  const figure = parent.appendChild(template.cloneNode(true));
  const container = figure.querySelector(".chart");
  figure.className = "";
  container.ariaLabel = spec.title;
  container.removeAttribute("style");
  figure.querySelector("h4").textContent = spec.title;
  figure.querySelector("figcaption").textContent = "A bar spans the interquartile range. The line is the median, and the dot is the mean.";
  figure.querySelector("script").textContent = JSON.stringify(spec);
}

function buildGeneColumns(index, genes) {
  const columns = [];
  const addColumn = (name, getCell) => columns.push({ name, cells: genes.map(getCell) });
  const formatMembership = ({ factor, direction }) => `${index.networkLabels[factor]} (${direction})`;
  addColumn("gene", (gene) => index.symbols[gene]);
  if (genes.some((gene) => index.symbols[gene] !== index.ids[gene])) addColumn("id", (gene) => index.ids[gene]);
  if (index.networkLabels.length) addColumn("networks", (gene) => index.membershipsByGene[gene].map(formatMembership).join("; "));
  for (const { name, values } of index.weights) addColumn(`weight in ${name}`, (gene) => values[gene]);
  for (const group of index.groups) addColumn(`mean in ${formatGroupName(index, group)}`, (gene) => getStatistic(group, "mean", gene));
  return columns;
}

function appendGeneTable(parent, index, genes) {
  const discreteNote = index.discreteRanges.length ? ", or of calls and grades as they are" : "";
  const caption = `Weights are per standard deviation of the gene. Means are of log values${discreteNote}, with no adjustment for covariates.`;
  appendTable(parent, "Genes found", caption, { columns: buildGeneColumns(index, genes) });
}

function appendTermTable(parent, index, rows) {
  const { ids, names, codes, factors, directions, q } = index.terms;
  const columns = [
    { name: "term", cells: rows.map((row) => names[codes[row]]) },
    { name: "network", cells: rows.map((row) => index.networkLabels[factors[row]]) },
    { name: "direction", cells: rows.map((row) => directions[row]) },
    { name: "q", cells: rows.map((row) => q[row]) },
    { name: "id", cells: rows.map((row) => ids[codes[row]]) },
  ];
  appendTable(parent, "Terms found", "This includes the near-duplicate terms that a network's table omits.", { columns, linkedColumns: ["network"] });
}

function appendTable(parent, title, captionText, content) {
  const row = appendElement(parent, "div", { className: "tables" });
  const container = appendElement(row, "div", { className: "table" });
  container.dataset.columns = "many";
  const titleBar = appendElement(container, "div", { className: "title-bar" });
  appendElement(titleBar, "h4", { textContent: title });
  appendElement(titleBar, "span", { className: "toolbar" });
  const scrollArea = appendElement(container, "div", { className: "scroll" });
  appendElement(scrollArea, "table");
  const caption = appendElement(container, "p", { className: "caption" });
  appendElement(caption, "button", { className: "show-more", textContent: "Show more" });
  appendElement(caption, "span", { className: "row-count" });
  caption.append(` ${captionText}`);
  new DataTable(container, content);
}
