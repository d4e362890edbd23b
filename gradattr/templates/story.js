"use strict";
// Keeps the address in step with the opened row, as in report.html#row-17. The page reads without this script too.

function openAddressedRow() {
  const row = document.getElementById(location.hash.slice(1));
  if (!row?.matches("details")) return;
  row.open = true;
  row.querySelector("summary").focus();
  row.scrollIntoView();
}

addEventListener("click", ({ target }) => {
  // A link to the current address raises no hashchange event.
  if (target.closest("a")?.hash === location.hash) openAddressedRow();
  const row = target.closest("summary")?.parentNode;
  if (!row) return;
  // The click has not opened or closed the row yet.
  if (!row.open) history.replaceState(null, "", `#${row.id}`);
  else if (location.hash === `#${row.id}`) history.replaceState(null, "", `#${row.closest("section").id}`);
});
addEventListener("hashchange", openAddressedRow);
addEventListener("load", openAddressedRow);
