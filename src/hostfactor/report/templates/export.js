// Copying and downloading. In all of these scripts, text enters the page only through textContent.
const OBJECT_URL_LIFETIME_MS = 60000;
const COPY_STATUS_DURATION_MS = 1500;
const FORMULA_PATTERN = new RegExp(`^(?:${SPREADSHEET_PATTERNS.formula})`, "s");
const NUMBER_PATTERN = new RegExp(`^(?:${SPREADSHEET_PATTERNS.number})$`);

function appendElement(parent, tagName, properties = {}) {
  const element = Object.assign(document.createElement(tagName), properties);
  return parent.appendChild(element);
}

function downloadFile(title, extension, content) {
  const stem = title.replace(/[^\p{L}\p{N}]+/gu, "_").replace(/^_|_$/g, "") || "hostfactor";
  const link = document.createElement("a");
  link.download = `${stem}.${extension}`;
  link.href = URL.createObjectURL(content instanceof Blob ? content : new Blob([content]));
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), OBJECT_URL_LIFETIME_MS);
}

async function copyToClipboard(button, text) {
  button.dataset.label ??= button.textContent;
  // A page that is served over plain HTTP has no clipboard.
  const isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  button.textContent = isCopied ? "Copied" : "Not allowed";
  setTimeout(() => { button.textContent = button.dataset.label; }, COPY_STATUS_DURATION_MS);
}

// As in the result files, text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
function escapeCell(value) {
  let text = String(value ?? "");
  if (FORMULA_PATTERN.test(text) && !NUMBER_PATTERN.test(text)) text = `'${text}`;
  return /["\t\n\r]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function formatTsv(rows) {
  return rows.map((row) => row.map(escapeCell).join("\t") + "\n").join("");
}
