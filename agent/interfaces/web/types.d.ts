// What the routes of routes.py reply, as far as the page reads it.

// biome-ignore lint/suspicious/noExplicitAny: BokehJS and DataTables come from Python packages, without their types.
type Library = any;
declare const Bokeh: Library;

type Child = Node | string | number | false | null | undefined | Child[];
type TagOf<T> = T extends `${infer Tag}.${string}` ? Tag : T;
type ElementOf<T> = TagOf<T> extends keyof HTMLElementTagNameMap ? HTMLElementTagNameMap[TagOf<T>] : HTMLElement;
type Named = { name: string };
type Remark = { text: string };
type Cells = Record<string, string>;
type Timed = { state: string; created_at: string; started_at: string | null; wall_s: number | null };

type Column = { key: string; label: string; kind: "fact" | "setting" | "figure"; better: string | null };
type Row = Timed & {
  version: number;
  id: string;
  name: string;
  study: string | null;
  runs: string[];
  count: number;
  states: Record<string, number>;
  why: string | null;
  reason: string | null;
  kind: string | null;
  shown_state: string | null;
  is_patched: boolean | null;
  progress: number | null;
  cells: Cells;
  other_settings: Cells;
  other_figures: Cells;
};

type Line = {
  id: string;
  axis: string;
  unit: string;
  estimated: boolean;
  revision: string;
  last: number;
  continues: boolean;
  x: number[];
  y: (number | null)[];
  smooth: (number | null)[] | null;
};
type Group = { label: string; runs: string[]; hidden?: boolean };
type Drawn = Line & { label: string; color: string; faded: boolean };

type Latest = Record<"step" | "steps" | "epoch" | "epochs" | "seconds_left", number | null> & {
  values: Record<string, number | null>;
};
type Finding = Record<"key" | "value" | "basis" | "spread" | "doubt" | "origin", string> & {
  label: string | null;
  best: string | null;
  n: number | null;
};
type Run = Timed &
  Record<"id" | "experiment" | "host" | "question" | "repeat" | "script" | "arguments", string> &
  Record<"name" | "why" | "reason" | "note" | "cost" | "verdict" | "command", string | null> &
  Record<"job_id" | "study" | "resumed_from" | "git_commit", string | null> &
  Record<"ended" | "is_published" | "has_results" | "retracted" | "uses_kit", boolean> &
  Record<"settings" | "environment" | "packages", Record<string, unknown>> &
  Record<"files" | "source", { name: string; bytes: number }[]> & {
    device: Named;
    parameters: Cells;
    findings: Finding[];
    advice: { evidence: string; place: string | null; gain: string | null }[];
    warnings: Remark[];
    conclusions: Remark[];
    stale: string[];
    patched: string[];
    diffs: string[];
    sources: { title: string; lines: { number: number; text: string; share: number }[] }[];
    checks: { name: string; status: string }[];
    gates: { name: string; passed: boolean; detail: string }[];
    skipped: Named[];
    left_on_host: { path: string; reason: string }[];
    verifications: {
      at: string;
      device: Named;
      verdict: string;
      differences: Remark[];
      findings: { key: string; verdict: string; shown: string[] }[];
    }[];
  };

type Change = { what: string; a: unknown; b: unknown };
type Diff = Record<"a" | "b", Timed & { id: string; experiment: string; device: Named; has_results: boolean }> &
  Record<"arguments" | "settings" | "packages" | "machine", Change[]> & {
    files: { path: string; kind: string; status: string; patch: string | null; truncated: boolean }[];
    findings: { key: string; ratio: number | null; basis: string; shown: string[] }[];
    warnings: Remark[];
  };

type StudySummary = { id: string; kind: string; name: string; states: Record<string, number>; created_at: string };
type Study = StudySummary & {
  runs: string[];
  note: string | null;
  view: { groups: Group[] } | null;
  error: string | null;
};
type SweepPoint = { label: string; runs: string[]; device: string | null };
type SweepView = {
  objective: { key: string; better: string } | null;
  ranked: (SweepPoint & { value: number; values: number[]; shown: string })[];
  unranked: (SweepPoint & { state: string })[];
  effects: {
    setting: string;
    span: string | null;
    levels: { label: string; values: number[]; unranked: number; median: number | null; shown: string | null }[];
  }[];
  confirm: string | null;
  has_best: boolean;
  seeds: number;
  ignores_seed: boolean;
  points_left: number;
};
type Bounds = Record<"ratio" | "low" | "high" | "difference" | "difference_low" | "difference_high", number | null>;
type Judged = Bounds & { key: string; verdict: string; n: number; shown: string[] };
type OptimizationView = Record<"stopped_by" | "patch" | "apply" | "cost", string | null> & {
  state: string;
  goal: { key: string; better: string | null };
  budget: Record<"trials" | "hours" | "cost", number | null>;
  baseline: { shown: string; noise_pct: number } | null;
  trials: (Record<"idea" | "diff" | "verdict", string> & {
    number: number;
    files: string[];
    measured: Judged | null;
    runs: string[];
    cost: string | null;
  })[];
  gain: Judged | null;
  warnings: Remark[];
  elapsed_s: number;
  tokens: number;
};
type ComparisonView = {
  kind: string;
  state: string;
  n: number;
  sides: { label: string; device: Named }[];
  findings: Judged[];
  warnings: Remark[];
  terms: { margin_pct: number };
};

type Readings = "utilization_pct" | "memory_used_mib" | "memory_total_mib" | "power_w" | "temperature_c";
type Gpu = Record<Readings, number | null> & {
  index: number;
  name: string | null;
  state: string;
  reason: string | null;
  processes: { pid: number | null; name: string | null }[];
};
type Host = Record<"kind" | "endpoint" | "problem" | "cost", string | null> & {
  name: string;
  default: boolean;
  runs: number;
  seconds: number;
  queue: { id: string; name: string; state: string; reason: string | null; job_id: string | null }[];
  seen: {
    state: string;
    error: string | null;
    gpus: Gpu[];
    runs: { id: string; experiment: string; state: string; nodes: { gpus: { index: number }[] }[] }[];
    cluster: {
      gpu_types: { type: string; total: number; free: number }[];
      jobs: Record<"id" | "name" | "state" | "reason", string>[];
    } | null;
  } | null;
};

type Order = {
  action: "start" | "rerun" | "resume" | "cancel" | "verify" | "forget" | "restore" | "fetch" | "confirm";
  run?: string;
  other?: string;
};
type Job = Record<"action" | "about" | "state" | "detail", string> & {
  id: number;
  started: string | null;
  is_study: boolean;
  error: { message: string; hint: string } | null;
};
type Note = { path: string; shared_path: string | null; html: string; own_html: string };

type Replies = {
  overview: { workspace: string; jobs: Job[]; unreachable: Cells };
  table: Record<"total" | "matching" | "stored", number> & {
    rows: Row[];
    columns: Column[];
    order: [string, boolean] | null;
  };
  columns: Column[];
  curves: {
    charts: { key: string; lines: Line[] }[];
    sources: { id: string; label: string }[];
    total: number;
    matching: number;
    unread: string[];
    live: boolean;
  };
  run: Run;
  news: { latest: Latest | null; problem: string | null };
  log: { lines: string[]; open_line: string; start: number; end: number; ended: boolean };
  file: { bytes: number; text: string | null; image: string | null; truncated: boolean };
  diff: Diff;
  studies: StudySummary[];
  study: Study;
  hosts: Host[];
  retry: object;
  choices: {
    hosts: { name: string; default: boolean }[];
    experiments: {
      name: string;
      group: string;
      error?: string;
      topics?: string[];
      parameters: Record<string, { default: unknown }>;
    }[];
  };
  notes: { path: string; title: string; modified_at: number }[];
  note: Note;
  add_to_note: Note;
  search: {
    hits: (Record<"title" | "text" | "path", string> & { caution: string | null; run_id?: string; part_of?: string })[];
  };
  act: Job;
};
