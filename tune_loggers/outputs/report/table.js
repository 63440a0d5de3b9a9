// The leaderboard: sorting, searching, selecting, each row's details, and the download.

function showLeaderboard() {
  const FIRST_ROWS = 10;
  const MORE_ROWS = 200;
  const ranks = data.rows.map((row) => String(row.rank ?? ""));
  const names = data.rows.map((row) => row.name);
  const columns = [
    { title: "#", isNumeric: true, shown: ranks, exact: ranks },
    { title: data.grouped ? "config" : "trial", shown: names, exact: names },
    ...data.columns,
  ];
  const searchable = data.rows.map((row, index) => {
    const cells = columns.flatMap((column) => [column.shown[index], `${column.title}=${column.exact[index]}`]);
    const trials = row.trials.flatMap((trial) => [data.trials[trial].fullName, ...data.trials[trial].tags]);
    return [...cells, ...trials, row.error].join("\n").toLowerCase();
  });
  let [sortedBy, direction, limit] = [0, 1, FIRST_ROWS];

  const textOrder = new Intl.Collator("en", { numeric: true });
  function sorted(rows) {
    const { exact, isNumeric } = columns[sortedBy];
    const key = (row) => (isNumeric ? Number(exact[row].replace("inf", "Infinity")) : exact[row]);
    const isGap = (row) => exact[row] === "" || Number.isNaN(key(row));
    const compare = (a, b) => (isNumeric ? (key(a) > key(b)) - (key(a) < key(b)) : textOrder.compare(key(a), key(b)));
    return rows.sort((a, b) => isGap(a) - isGap(b) || direction * compare(a, b)); // Gaps come last either way.
  }

  function details(index) {
    const row = data.rows[index];
    const trials = row.trials.map((trial) => data.trials[trial]);
    const facts = [
      ...trials.map((trial) => [`${trial.status} trial`, trial.fullName]),
      ["checkpoint", row.checkpoint],
      ["error", row.error],
      ["tags", trials[0].tags.join(", ")],
    ].filter(([, value]) => value);
    const config = [...trials[0].config, ...data.sharedConfig];
    const list = (pairs) => html("dl", {}, pairs.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
    const heading = config.length ? html("strong", {}, trials.length > 1 ? "Config of the first" : "Config") : null;
    return html("tr", { class: "details" }, html("td", { class: "wrap", colspan: columns.length }, list(facts), heading, list(config)));
  }

  function tableRow(index) {
    const row = html("tr", { class: selection.rows.has(index) ? "picked" : null });
    const tick = html("input", { type: "checkbox", "aria-label": `Highlight ${names[index]}` });
    tick.checked = selection.rows.has(index);
    tick.addEventListener("change", () => {
      selection.rows[tick.checked ? "add" : "delete"](index);
      row.classList.toggle("picked", tick.checked);
      selection.changed();
    });
    const name = html("button", { "aria-expanded": false, title: "Show the whole config" }, names[index]);
    name.addEventListener("click", () => {
      const opens = name.getAttribute("aria-expanded") === "false";
      name.setAttribute("aria-expanded", opens);
      if (opens) row.after(details(index));
      else row.nextSibling.remove();
    });
    const cells = data.columns.map(({ isNumeric, isStatus, shown, exact }) => {
      const kind = isStatus && shown[index].includes("failed") ? "failed" : isNumeric ? "number" : null;
      return html("td", { class: kind, title: (isStatus && data.rows[index].error) || exact[index] }, shown[index]);
    });
    row.append(html("td", {}, html("label", {}, tick, ranks[index] || "–")), html("td", {}, name), ...cells);
    return row;
  }

  function draw() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    const isInBrushes = (index) => !selection.brushed || data.rows[index].trials.some((t) => selection.brushed.has(t));
    const found = [...data.rows.keys()].filter((i) => isInBrushes(i) && words.every((w) => searchable[i].includes(w)));
    byId("table").tBodies[0].replaceChildren(...sorted(found).slice(0, limit).map(tableRow));
    byId("shown").textContent = found.length < data.rows.length ? `${found.length} of ${data.rows.length} match` : "";
    byId("more").hidden = found.length <= limit;
    byId("more").textContent = `Show ${Math.min(found.length - limit, MORE_ROWS)} more`;
    headers.forEach((header, index) => {
      header.setAttribute("aria-sort", index !== sortedBy ? "none" : direction > 0 ? "ascending" : "descending");
    });
  }

  const headers = columns.map((column, index) => {
    function onclick() {
      [sortedBy, direction] = [index, index === sortedBy ? -direction : 1];
      draw();
    }
    const button = html("button", { onclick, title: column.title }, shortened(column.title, 40));
    return html("th", { scope: "col", class: column.isNumeric && index ? "number" : null }, button);
  });
  byId("table").tHead.append(html("tr", {}, headers));
  byId("search").addEventListener("input", draw);
  byId("more").addEventListener("click", () => {
    limit += MORE_ROWS;
    draw();
  });
  byId("download").addEventListener("click", () => {
    const file = new Blob(["\ufeff", data.csv], { type: "text/csv" }); // Without the mark, Excel misreads accents.
    html("a", { href: URL.createObjectURL(file), download: "leaderboard.csv" }).click();
  });
  // A tick alone leaves the rows as they are, so that the keyboard's focus stays on it.
  let brushed = null;
  selection.listeners.push(() => {
    if (selection.brushed !== brushed) draw();
    brushed = selection.brushed;
  });
  selection.onClear.push(draw);
  draw();
}

showLeaderboard();
