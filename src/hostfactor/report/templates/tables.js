// Sortable, filterable tables. A table may have 100,000 rows, so it is built from its JSON when it first becomes
// visible, and only its first rows are rendered.
const INITIAL_ROW_COUNT = 10;
const ROW_COUNT_INCREMENT = 100;
// Unless the reader has asked for more rows, a table of up to this many is printed whole, and a network's is shortened.
const MAX_WHOLLY_PRINTED_ROWS = 30;
const PRINTED_NETWORK_ROWS = 5;
const MAX_PRINTED_COLUMNS = 10;
const MAX_UNWRAPPED_LENGTH = 24;
const P_VALUE_COLUMN_PATTERN = /^[pq](,|$)/;
const collator = new Intl.Collator("en", { numeric: true });
const tablesByContainer = new Map();

// Return a function that formats the numbers of a column, or null for a column of text. All numbers get the same
// number of decimals. If four decimals are too few, p- and q-values get two significant digits. Other numbers get
// four, or their whole integer part.
function createNumberFormatter(cells, columnName) {
  const numbers = cells.filter((cell) => typeof cell === "number");
  if (!numbers.length) return null;
  const isExact = (decimals) => numbers.every((number) => Number(number.toFixed(decimals)) === number);
  const decimals = [0, 1, 2, 3, 4].find(isExact);
  if (decimals !== undefined) return (number) => number.toFixed(decimals);
  const digitCount = P_VALUE_COLUMN_PATTERN.test(columnName) ? 2 : 4;
  return (number) => {
    if (number && Math.abs(number) < 0.001) return number.toExponential(1);
    return Math.abs(number) >= 1000 ? number.toFixed(0) : String(Number(number.toPrecision(digitCount)));
  };
}

function decodeColumn({ cells, levels }) {
  return levels ? cells.map((code) => levels[code]) : cells;
}

function isBlank(cell) {
  return cell === null || cell === "";
}

class DataTable {
  constructor(container, content = JSON.parse(container.querySelector("script").textContent)) {
    const { columns, linkedColumns = [], rowFilters = {} } = content;
    const columnCells = columns.map(decodeColumn);
    this.container = container;
    this.columnNames = columns.map(({ name }) => name);
    this.formatters = columnCells.map((cells, index) => createNumberFormatter(cells, this.columnNames[index]));
    this.rows = columnCells[0].map((_, rowIndex) => columnCells.map((cells) => cells[rowIndex]));
    this.rowLimit = INITIAL_ROW_COUNT;
    this.filters = [];
    this.linkedColumns = new Set(linkedColumns);
    this.rowFilters = Object.entries(rowFilters).map(([label, indices]) => ({ label, rows: new Set(indices.map((index) => this.rows[index])) }));

    const table = container.querySelector("table");
    table.classList.toggle("records", columns.length > MAX_PRINTED_COLUMNS);
    this.headerRow = table.createTHead().insertRow();
    this.body = table.createTBody();
    this.showMoreButton = container.querySelector(".show-more");
    this.showMoreButton.onclick = () => this.showMoreRows();
    this.addHeaders();
    this.addToolbar();
    tablesByContainer.set(container, this);
    this.renderRows();
  }

  addHeaders() {
    this.columnNames.forEach((name, columnIndex) => {
      const header = appendElement(this.headerRow, "th", { className: this.formatters[columnIndex] ? "number" : "", scope: "col" });
      // The print style shows this attribute, because browsers do not repeat a button on each printed page.
      header.dataset.name = name;
      appendElement(header, "button", { textContent: name, title: "Sort", onclick: () => this.sortRows(columnIndex) });
    });
  }

  addToolbar() {
    const toolbar = this.container.querySelector(".toolbar");
    const title = this.container.querySelector("h4").textContent;
    for (const filter of this.rowFilters) {
      const properties = { textContent: `${filter.label} (${filter.rows.size})`, ariaPressed: "false", onclick: () => this.toggleRowFilter(filter) };
      filter.button = appendElement(toolbar, "button", properties);
    }
    this.clearButton = appendElement(toolbar, "button", { hidden: true, title: "Show all rows", onclick: () => this.setFilters([]) });
    this.searchInput = appendElement(toolbar, "input", {
      type: "search",
      placeholder: "Filter",
      ariaLabel: `Filter ${title}`,
      hidden: this.rows.length <= INITIAL_ROW_COUNT,
      oninput: () => this.renderRows(),
    });
    const addExportButtons = (suffix, extension, getText) => {
      appendElement(toolbar, "button", { textContent: `Copy${suffix}`, onclick: (event) => copyToClipboard(event.target, getText()) });
      appendElement(toolbar, "button", { textContent: `Save${suffix}`, onclick: () => downloadFile(title + suffix, extension, getText()) });
    };
    addExportButtons("", "tsv", () => formatTsv([this.columnNames, ...this.matchingRows]));
    const geneColumn = this.columnNames.findIndex((name) => name === "gene" || name === "genes");
    if (geneColumn >= 0 && !this.formatters[geneColumn]) {
      addExportButtons(" genes", "txt", () => formatTsv(this.listGenes(geneColumn).map((gene) => [gene])));
    }
  }

  listGenes(columnIndex) {
    const cells = this.matchingRows.map((row) => row[columnIndex]);
    const genes = this.columnNames[columnIndex] === "genes" ? cells.flatMap((cell) => cell.split(", ")) : cells;
    return [...new Set(genes)];
  }

  toggleRowFilter({ button }) {
    button.ariaPressed = String(button.ariaPressed !== "true");
    this.rowLimit = button.ariaPressed === "true" ? ROW_COUNT_INCREMENT : INITIAL_ROW_COUNT;
    this.renderRows();
  }

  // Show only the rows that match every [column name, value] pair.
  setFilters(pairs) {
    this.filters = pairs
      .map(([name, value]) => ({ columnIndex: this.columnNames.indexOf(name), name, value }))
      .filter(({ columnIndex }) => columnIndex >= 0);
    const description = this.filters.map(({ name, value }) => `${name}: ${value}`).join(", ");
    this.clearButton.hidden = !description;
    this.clearButton.textContent = `${description} ✕`;
    this.rowLimit = description ? ROW_COUNT_INCREMENT : INITIAL_ROW_COUNT;
    this.searchInput.value = "";
    for (const { button } of this.rowFilters) button.ariaPressed = "false";
    this.renderRows();
  }

  // Numbers are first sorted in descending order, except p- and q-values. Blank cells are last in either order.
  sortRows(columnIndex) {
    const header = this.headerRow.cells[columnIndex];
    const isNumeric = Boolean(this.formatters[columnIndex]);
    const initialSign = isNumeric && !P_VALUE_COLUMN_PATTERN.test(this.columnNames[columnIndex]) ? -1 : 1;
    const sign = { ascending: -1, descending: 1 }[header.getAttribute("aria-sort")] ?? initialSign;
    const compareCells = isNumeric ? (a, b) => a - b : collator.compare;
    this.rows.sort((firstRow, secondRow) => {
      const a = firstRow[columnIndex];
      const b = secondRow[columnIndex];
      if (a === b) return 0;
      return isBlank(a) - isBlank(b) || sign * compareCells(a, b);
    });
    for (const cell of this.headerRow.cells) cell.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    this.renderRows();
  }

  showMoreRows() {
    const firstNewIndex = this.body.rows.length;
    this.rowLimit += ROW_COUNT_INCREMENT;
    this.renderRows();
    if (this.showMoreButton.hidden) {
      // The focus would be lost with the hidden button.
      const firstNewRow = this.body.rows[firstNewIndex];
      firstNewRow.tabIndex = -1;
      firstNewRow.focus();
    }
  }

  getSearchText(row) {
    row.searchText ??= row.filter((_, columnIndex) => !this.formatters[columnIndex]).join(" ").toLowerCase();
    return row.searchText;
  }

  getRowLimit() {
    if (!document.body.classList.contains("printing") || this.rowLimit > INITIAL_ROW_COUNT) return this.rowLimit;
    if (this.container.closest("#networks")) return PRINTED_NETWORK_ROWS;
    return this.matchingRows.length <= MAX_WHOLLY_PRINTED_ROWS ? Infinity : this.rowLimit;
  }

  renderRows() {
    const words = this.searchInput.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matchesFilters = (row) => this.filters.every(({ columnIndex, value }) => String(row[columnIndex]) === value);
    const matchesSearch = (row) => words.every((word) => this.getSearchText(row).includes(word));
    const activeRowFilters = this.rowFilters.filter(({ button }) => button.ariaPressed === "true");
    const matchesRowFilters = (row) => activeRowFilters.every(({ rows }) => rows.has(row));
    this.matchingRows = this.rows.filter((row) => matchesRowFilters(row) && matchesFilters(row) && matchesSearch(row));
    const rowLimit = this.getRowLimit();

    this.body.replaceChildren();
    for (const row of this.matchingRows.slice(0, rowLimit)) {
      const rowElement = this.body.insertRow();
      row.forEach((value, columnIndex) => this.renderCell(rowElement, value, columnIndex));
    }
    this.showMoreButton.hidden = this.matchingRows.length <= rowLimit;
    const conditions = [
      ...activeRowFilters.map(({ label }) => label.toLowerCase()),
      ...this.filters.map(({ name, value }) => `${name}: ${value}`),
      ...(words.length ? [`“${words.join(" ")}”`] : []),
    ];
    this.container.querySelector(".row-count").textContent = this.describeRows(conditions);
  }

  // State whether the table is filtered by `conditions` and whether it is shortened, which paper would not show otherwise.
  describeRows(conditions) {
    const [shownCount, matchingCount, totalCount] = [this.body.rows, this.matchingRows, this.rows].map(({ length }) => length.toLocaleString("en"));
    const sentences = [];
    if (conditions.length) sentences.push(`Filtered by ${conditions.join(", ")}: ${matchingCount} of ${totalCount} rows.`);
    if (shownCount !== matchingCount) sentences.push(`Shortened to the first ${shownCount} of ${matchingCount} rows.`);
    return sentences.join(" ");
  }

  renderCell(rowElement, value, columnIndex) {
    const formatNumber = this.formatters[columnIndex];
    const columnName = this.columnNames[columnIndex];
    const cell = appendElement(rowElement, "td", { textContent: value !== null && formatNumber ? formatNumber(value) : value });
    cell.dataset.name = columnName;
    if (formatNumber) {
      cell.className = "number";
    } else if (cell.textContent.length > MAX_UNWRAPPED_LENGTH) {
      cell.title = value;
      cell.className = columnName === "genes" ? "truncated" : "wrapped";
      if (columnName === "genes") cell.tabIndex = 0;
    }
    if (this.linkedColumns.has(columnName)) linkNetworks(cell);
  }
}

// Turn each "network 3", or a whole label such as "3. name", into a link to its card or to the table of networks.
function linkNetworks(cell) {
  const parts = cell.textContent.split(/(\bnetwork \d+|^\d+†?\. .*)/);
  cell.replaceChildren();
  parts.forEach((part, index) => {
    const isNetwork = index % 2 === 1;
    const target = isNetwork && [`factor_${part.match(/\d+/)[0]}`, "network-table"].find((id) => document.getElementById(id));
    if (target) appendElement(cell, "a", { href: `#${target}`, textContent: part });
    else cell.append(part);
  });
}

function filterSampleTable(pairs) {
  const container = document.getElementById("sample-table");
  tablesByContainer.get(container).setFilters(pairs);
  container.scrollIntoView();
}
