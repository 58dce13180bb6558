// One command, from sending it to its result. It is sent until JetStream
// acknowledges it, always as the same bytes, so it runs at most once.
import { createHash } from "node:crypto";
import { errorOf, IdInUseError, NoResultError, SandmeterError } from "./errors.js";
import type { Commands, Result } from "./generated/wire.js";
import { checkedId, newId } from "./ids.js";
import { bufferOf } from "./link.js";
import type { Link, Message } from "./link.js";
import type { ResultWith } from "./options.js";
import { firstLookMs, nextLookMs } from "./output.js";
import { Alarm, Scope } from "./signals.js";

export const defaultStartWithinMs = 5 * 60_000;
export const maxTimeoutMs = 24 * 3_600_000;

/** A command, less what the client fills in. */
export type Fields<Op extends keyof Commands> = Omit<Commands[Op], "id" | "start_within_ms"> & {
  id?: string | undefined;
  user_id: string;
  start_within_ms?: number | undefined;
};

/** A command that is ready to be sent. */
interface Request {
  op: keyof Commands;
  body: Buffer;
  /** Tells this command's result and output from another's. It is needed only if the caller chose the ID. */
  digest: string | undefined;
}

export class Call {
  sent: boolean;
  readonly #alarm = new Alarm();
  #answer: Message | "refused" | undefined;

  private constructor(
    readonly link: Link,
    readonly id: string,
    readonly userId: string,
    /** The longest that the command can take if a consumer is there. */
    readonly withinMs: number,
    /** Is absent for a command that was sent earlier. */
    readonly request?: Request,
  ) {
    this.sent = !request;
  }

  /** Makes a call for a command that runs for at most `runsMs`. */
  static of<Op extends keyof Commands>(link: Link, op: Op, fields: Fields<Op>, runsMs = 0): Call {
    const { id: chosen, user_id, start_within_ms = link.settings.startWithinMs, ...rest } = fields;
    const id = chosen === undefined ? newId() : checkedId("id", chosen);
    const body = encode({ id, user_id, start_within_ms, ...rest });
    const most = link.nc.info?.max_payload ?? Infinity;
    if (body.length > most) {
      const sizes = Object.entries(rest).map(([field, value]) => ({ field, bytes: encode({ value }).length }));
      const [largest] = sizes.sort((a, b) => b.bytes - a.bytes);
      throw new SandmeterError("invalid_command", `${largest?.field ?? "user_id"} is too large: the command has ${body.length} bytes, and NATS takes ${most}`);
    }
    const digest = chosen === undefined ? undefined : createHash("sha256").update(`${op} `).update(body).digest().toString("base64url", 0, 18);
    return new Call(link, id, user_id, (start_within_ms ?? defaultStartWithinMs) + runsMs, { op, body, digest });
  }

  static earlier(link: Link, userId: string, id: string): Call {
    return new Call(link, checkedId("id", id), userId, maxTimeoutMs + defaultStartWithinMs);
  }

  /** Whether the ID may have been used before. */
  get known(): boolean {
    return !this.request || this.request.digest !== undefined;
  }

  /** Listens for the answer until `life` ends, and sends the command. */
  async send(life: AbortSignal, giveUp?: AbortSignal): Promise<void> {
    const answer = (message: Message | "refused") => {
      this.#answer ??= message;
      this.#alarm.ring();
    };
    this.link.subscribe(`sandbox.result.${this.id}`, life, answer);
    if (!this.request) return;
    const { op, body } = this.request;
    if (this.known) {
      this.link.subscribe(`sandbox.dead.${op}`, life, ({ data, headers }) => {
        if (body.equals(data) && headers?.get("Sandmeter-Code") === "id_in_use") answer("refused");
      });
    }
    await this.link.publish(op, body, this, life, giveUp);
  }

  /** Waits for the result, and reads the stream in case the subscription has missed it. */
  async result(life: AbortSignal): Promise<Result> {
    const overdue = performance.now() + this.withinMs + this.link.settings.patienceMs;
    for (let interval = this.known ? 0 : firstLookMs; !this.#answer; interval = nextLookMs(interval)) {
      if (await this.#alarm.sleep(interval, life)) continue;
      const late = performance.now() > overdue;
      const stored = await this.link.read("SANDBOX_RESULTS", `sandbox.result.${this.id}`, life);
      this.#answer ??= stored;
      if (late && !stored) throw new Error("no consumer answered in time; check that one is running and ready");
    }
    if (this.#answer === "refused") throw new IdInUseError(this.id);
    const result = JSON.parse(bufferOf(this.#answer.data).toString()) as Result;
    this.refuseForeign(this.#answer);
    if (this.known && (result.user_id ?? this.userId) !== this.userId) throw new IdInUseError(this.id);
    return result;
  }

  /** Throws if a result or output belongs to another command with this ID. */
  refuseForeign({ headers }: Message): void {
    const [ours, theirs] = [this.request?.digest, headers?.get("Sandmeter-Digest")];
    if (ours && theirs && ours !== theirs) throw new IdInUseError(this.id);
  }

  /** Says of whatever stopped the wait whether the command may have run. */
  explain(error: unknown): SandmeterError {
    if (error instanceof NoResultError) return new NoResultError(this.id, this.sent, error.cause);
    return error instanceof SandmeterError ? error : new NoResultError(this.id, this.sent, error);
  }
}

/**
 * Writes JSON as the consumer does when it takes a command's digest, given the fields in the schema's order.
 * JSON.stringify would turn NaN into null, and a budget of NaN into no budget.
 */
function encode(command: object): Buffer {
  const json = JSON.stringify(command, (field, value: unknown) => {
    if (typeof value === "bigint" || (typeof value === "number" && !Number.isFinite(value))) {
      throw new SandmeterError("invalid_command", `${field} must be a finite number`);
    }
    return value;
  });
  return Buffer.from(json.replaceAll("\u2028", "\\u2028").replaceAll("\u2029", "\\u2029"));
}

/** Runs a command that has no output and cannot be cancelled. */
export async function run<Op extends keyof Commands>(link: Link, op: Op, fields: Fields<Op>, signal?: AbortSignal, runsMs = 0): Promise<Result> {
  const call = Call.of(link, op, fields, runsMs);
  const life = new Scope(link.open.signal, signal);
  let result: Result;
  try {
    await call.send(life.signal);
    result = await call.result(life.signal);
  } catch (error) {
    throw call.explain(error);
  } finally {
    life.end();
  }
  link.settings.onResult?.(result);
  if (result.error) throw errorOf(result.error, result);
  return result;
}

/** Vouches to the compiler for fields that every good result of this op has. */
export function having<K extends keyof Result>(result: Result, ...fields: K[]): ResultWith<K> {
  const missing = fields.find((field) => result[field] === undefined);
  if (missing) throw new SandmeterError("internal", `the result of ${result.op} ${result.id} has no ${missing}`, { result });
  return result as ResultWith<K>;
}
