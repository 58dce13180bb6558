import { Call, maxTimeoutMs } from "./call.js";
import { SandmeterError } from "./errors.js";
import { follow } from "./follow.js";
import type { Link } from "./link.js";
import type { CommandOptions, ExecOutcome } from "./options.js";

const defaultTimeoutMs = 10 * 60_000;
/** How a script says that its path does not exist. */
const exitNotFound = 66;

/** A session's sandbox, as the commands that work in it name it. */
export class Target {
  constructor(
    readonly link: Link,
    readonly fields: { user_id: string; session_id: string; expect_sandbox?: string | undefined },
  ) {}

  expect(identity: string): Target {
    return new Target(this.link, { ...this.fields, expect_sandbox: identity });
  }

  /** Keeps the schema's order, sorts `env` and leaves out what is empty, so that our digest is the consumer's. */
  execCall(command: string, options: CommandOptions, background: boolean): Call {
    const { id, cwd, env, timeout_ms, run_as, stdin, stdin_base64, excerpt_bytes, ...unknown } = options;
    const variables = Object.entries(env ?? {}).sort(([a], [b]) => (a < b ? -1 : 1));
    const input = stdin === undefined ? stdin_base64 : Buffer.from(stdin).toString("base64");
    const fields = {
      id,
      ...this.fields,
      command,
      cwd: cwd || undefined,
      env: variables.length > 0 ? Object.fromEntries(variables) : undefined,
      timeout_ms,
      run_as,
      background: background || undefined,
      stdin_base64: input || undefined,
      excerpt_bytes,
      ...unknown, // so that the consumer names a misspelt option
    };
    return Call.of(this.link, "exec", fields, background ? 0 : (timeout_ms ?? defaultTimeoutMs));
  }

  /** Runs one of the client's own scripts, and turns every end but success into an error. */
  async script(script: string, args: string[], signal: AbortSignal | undefined): Promise<ExecOutcome> {
    const words = args.map((arg) => `'${arg.replaceAll("'", "'\\''")}'`);
    const result = await follow(this.execCall(`set -- ${words.join(" ")}\n${script}`, { timeout_ms: maxTimeoutMs }, false), { signal });
    const { status, exit_code, stderr } = result.exec;
    const complaint = stderr.trim().slice(0, 1000);
    if (exit_code === 0) return result;
    if (status === "budget_exceeded") throw new SandmeterError(status, "the session has reached its budget", { result });
    if (exit_code === undefined) {
      throw new SandmeterError("outcome_unknown", `a step in the sandbox ended as ${status}, and may or may not have been done`, { result });
    }
    if (exit_code === exitNotFound) throw new SandmeterError("not_found", complaint, { result });
    throw new SandmeterError("invalid_command", `the sandbox refused: ${complaint}`, { result });
  }
}

/** Spells a file command's path for a script, which starts at home. No tool takes the result for an option. */
export function shellPath(path: string): string {
  if (path.startsWith("/")) return path;
  return path === "~" || path.startsWith("~/") ? `.${path.slice(1)}` : `./${path}`;
}
