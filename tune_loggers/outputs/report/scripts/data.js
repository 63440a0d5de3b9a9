// What content.py has worked out. A trial is an index into data.trials, and a row one into data.rows.

// JSON has no NaN, infinity or long integers.
function withAllNumbers(_key, value) {
  if (value?.float) return Number(value.float);
  if (value?.integer) return value.isNegative ? -BigInt(value.integer) : BigInt(value.integer);
  return value;
}

export const data = JSON.parse(document.getElementById("data").textContent, withAllNumbers);
export const allTrials = [...data.trials.keys()];
export const allRows = [...data.rows.keys()];
// By trial, its row. With --over, a trial that Tune replaced has none.
export const rowOf = new Map(allRows.flatMap((row) => data.rows[row].trials.map((trial) => [trial, row])));
