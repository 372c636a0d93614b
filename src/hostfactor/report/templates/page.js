// Event handling. Content is rendered when it becomes visible: on expanding a section, following a link, or printing.
let latestRenderId = 0;

function queryVisible(selector) {
  const isVisible = (element) => !element.closest("details:not([open])") && element.offsetParent !== null;
  return [...document.querySelectorAll(selector)].filter(isVisible);
}

// Charts are rendered one per task, so that the page stays responsive. A later call cancels an earlier one.
async function renderVisibleContent() {
  for (const container of queryVisible(".table")) {
    if (!tablesByContainer.has(container)) new DataTable(container);
  }
  latestRenderId += 1;
  const renderId = latestRenderId;
  document.body.ariaBusy = "true";
  for (const figure of queryVisible("figure")) {
    const view = await renderChart(figure);
    if (view) await new Promise((resolve) => setTimeout(resolve));
    if (renderId !== latestRenderId) return;
  }
  document.body.ariaBusy = "false";
}

function revealLinkTarget() {
  const target = document.getElementById(location.hash.slice(1));
  for (let element = target; element; element = element.parentElement) {
    if (element.tagName === "DETAILS") element.open = true;
  }
  target?.scrollIntoView();
}

// The printed page has the sections that are expanded, and only the titles of the others.
function applyPrintLayout() {
  document.body.classList.add("printing");
  for (const container of queryVisible(".table")) (tablesByContainer.get(container) ?? new DataTable(container)).renderRows();
  for (const figure of queryVisible("figure")) renderChart(figure);
}

function restoreScreenLayout() {
  document.body.classList.remove("printing");
  for (const table of tablesByContainer.values()) table.renderRows();
  renderVisibleContent();
}

function handleClick({ target }) {
  if (target.dataset?.save) saveChart(target.closest("figure"), target.dataset.save);
  if (target.dataset?.copy !== undefined) copyToClipboard(target, target.closest(".code").querySelector("pre").textContent);
  // A link to the current fragment fires no hashchange event.
  if (target.closest?.("a[href^='#']")?.hash === location.hash) revealLinkTarget();
}

function initializeSearchForm(form) {
  const input = form.querySelector("textarea");
  form.onsubmit = (event) => {
    event.preventDefault();
    searchGenes(input.value);
  };
  document.getElementById("search-results").onclick = ({ target }) => {
    if (!target.dataset.query) return;
    input.value = target.dataset.query;
    input.focus();
    form.requestSubmit();
  };
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    form.requestSubmit();
  };
  input.oninput = (event) => {
    if (!input.value || event.inputType === "insertFromPaste") searchGenes(input.value);
  };
}

addEventListener("beforeprint", applyPrintLayout);
addEventListener("afterprint", restoreScreenLayout);
addEventListener("resize", renderVisibleContent);
addEventListener("hashchange", revealLinkTarget);
document.addEventListener("toggle", renderVisibleContent, true);
document.addEventListener("click", handleClick);

const searchForm = document.getElementById("search-form");
if (searchForm) initializeSearchForm(searchForm);
revealLinkTarget();
renderVisibleContent();
