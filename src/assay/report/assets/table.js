// Sorts, filters and pages the table. Only one page is in the document, so that it stays quick.
(() => {
  "use strict";
  const body = byId("rows");
  const pageSize = Number(body.dataset.page);
  const collator = new Intl.Collator("en", { numeric: true });
  const columns = [...document.querySelectorAll("#table th")].map((header, index) => ({
    header, index, key: header.dataset.key, title: header.textContent,
    isNumeric: header.classList.contains("numeric"), isPercent: "percent" in header.dataset,
    input: byId("column-filters").cells[index].firstElementChild,
  }));
  let rows = [...body.rows, ...byId("later-rows").rows].map((row) => ({
    element: row,
    texts: [...row.cells].map((cell) => cell.textContent.toLowerCase()),
    values: [...row.cells].map((cell) => Number(cell.dataset.value)),
  }));
  byId("later-rows").remove();
  const reader = filterReader(columns, rows);
  let [kept, start] = [rows, 0];

  function show(from, most = pageSize) {
    const page = kept.slice(from, from + most);
    const lines = document.createDocumentFragment();
    for (const row of page) lines.append(row.element);
    body.replaceChildren(lines);
    const [matching, all] = [kept, rows].map((some) => some.length.toLocaleString("en"));
    byId("showing").textContent = kept.length
      ? `Rows ${from + 1} to ${from + page.length} of ${matching}${kept.length < rows.length ? `, filtered from ${all}` : ""}`
      : "No row matches.";
    byId("previous").disabled = from === 0;
    byId("next").disabled = from + pageSize >= kept.length;
    byId("previous").hidden = byId("next").hidden = kept.length <= pageSize;
  }

  function turnTo(from) {
    show((start = from < kept.length ? from : 0));
    const filters = Object.fromEntries(columns.map(({ key, input }) => [key, input.value]));
    remember({ start, filters, filter: byId("filter").value });
  }

  function filter(from = 0) {
    const conditions = [];
    for (const { input, ...column } of [{ input: byId("filter") }, ...columns]) {
      const own = column.key ? reader.ofColumn(column, input.value) : reader.ofAny(input.value);
      input.ariaInvalid = own.some((one) => one.problem);
      conditions.push(...own);
    }
    const problems = conditions.flatMap((one) => one.problem ?? []);
    kept = problems.length ? [] : rows.filter((row) => conditions.every((one) => one.keeps(row)));
    const hints = new Set(conditions.flatMap((one) => one.hint ?? []));
    const reading = [`Keeping: ${conditions.map((one) => one.reading).join("; ")}.`, ...hints];
    byId("reading").textContent = conditions.length ? (problems.length ? problems : reading).join(" ") : "";
    byId("reading").classList.toggle("problem", problems.length > 0);
    byId("clear").hidden = !conditions.length;
    turnTo(from);
  }

  function sortBy({ header, index, isNumeric }, direction) {
    for (const other of columns) other.header.ariaSort = null;
    header.ariaSort = direction;
    const sign = direction === "ascending" ? 1 : -1;
    const compare = isNumeric ? (a, b) => a.values[index] - b.values[index] : (a, b) => collator.compare(a.texts[index], b.texts[index]);
    const isEmpty = (row) => row.texts[index] === "";
    // Empty cells go last in both directions.
    rows = [...rows].sort((a, b) => (isEmpty(a) || isEmpty(b) ? isEmpty(a) - isEmpty(b) : sign * compare(a, b)));
  }

  for (const column of columns) {
    column.input.value = view.filters?.[column.key] ?? "";
    column.input.addEventListener("input", () => filter());
    if (view.sort?.[0] === column.key) sortBy(column, view.sort[1]);
    column.header.querySelector("button").addEventListener("click", () => {
      view.sort = [column.key, column.header.ariaSort === "ascending" ? "descending" : "ascending"];
      sortBy(column, view.sort[1]);
      filter();
    });
  }
  byId("filter").value = view.filter ?? "";
  byId("filter").addEventListener("input", () => filter());
  byId("clear").addEventListener("click", () => {
    for (const input of document.querySelectorAll("#table input")) input.value = "";
    filter();
    byId("filter").focus();
  });
  byId("previous").addEventListener("click", () => turnTo(start - pageSize));
  byId("next").addEventListener("click", () => turnTo(start + pageSize));
  addEventListener("beforeprint", () => show(0, Infinity));
  addEventListener("afterprint", () => show(start));
  filter(view.start);
})();
