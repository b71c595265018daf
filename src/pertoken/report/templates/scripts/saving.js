// Keeps the reader's edits: over a reload, in a saved copy, and on paper.

// Edits belong to one tab and one file. A report that is written again starts from its own values.
const storageKey = `pertoken ${location.pathname} ${model.digest} ${JSON.stringify(typedTexts())}`;

// A preview or a sandbox may forbid storage, and the page must still work there.
function withStorage(use) {
  try {
    use(sessionStorage);
  } catch {}
}

function restoreEdits() {
  withStorage((storage) => {
    const texts = JSON.parse(storage[storageKey] ?? JSON.stringify(typedTexts()));
    // The mean's default follows the peak, and must do so before a typed mean can be told from it.
    fill(texts);
    readSettings();
    fill(texts);
  });
}

function keepEdits() {
  withStorage((storage) => (storage[storageKey] = JSON.stringify(typedTexts())));
  // A copy holds attributes, whether it is saved by this page or by the browser.
  for (const input of boxes.values()) input.defaultValue = input.value;
}

// The copy is the page as it stands, so that it is right even where scripts cannot run.
async function saveCopy() {
  await drawAll();
  const file = new Blob(["<!doctype html>\n", document.documentElement.outerHTML], { type: "text/html" });
  const name = decodeURIComponent(location.pathname.split("/").pop()).replace(/(-copy)?\.html$/i, "");
  element("a", { href: URL.createObjectURL(file), download: `${name || "report"}-copy.html` }).click();
}

function unfoldForPrinting() {
  drawAll();
  const folded = all("details:not([open])");
  for (const box of folded) box.open = true;
  addEventListener("afterprint", () => folded.forEach((box) => (box.open = false)), { once: true });
}
