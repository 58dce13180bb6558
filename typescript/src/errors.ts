import type { ErrorCode, Failure, Result } from "./generated/wire.js";

/** The codes of what the client itself finds. */
export type ClientErrorCode = "no_result" | "id_in_use" | "cancelled" | "output_lost" | "file_changed" | "unsafe_archive" | "terminal_ended";

interface Details {
  retryable?: boolean;
  result?: Result | undefined;
  cause?: unknown;
}

/** Every failure that Sandmeter or this client reports. Tell them apart by `code`. */
export class SandmeterError extends Error {
  override name = "SandmeterError";
  readonly code: ErrorCode | ClientErrorCode;
  /** Nothing ran, and the same call may succeed under a new ID. */
  readonly retryable: boolean;
  /** The command's result, if one came. A failure has a cost too. */
  readonly result: Result | undefined;

  constructor(code: ErrorCode | ClientErrorCode, message: string, details: Details = {}) {
    super(`${code}: ${message}`, "cause" in details ? { cause: details.cause } : {});
    this.code = code;
    this.retryable = details.retryable ?? false;
    this.result = details.result;
  }
}

/** The client stopped waiting. `cause` says why: a signal's reason, or what went wrong with NATS. */
export class NoResultError extends SandmeterError {
  override name = "NoResultError";

  constructor(
    readonly id: string,
    /** The command may have been stored, and so may have run or may yet. `Session.wait` picks it up. */
    readonly sent: boolean,
    cause: unknown,
  ) {
    const what = sent ? "has no result yet, and may still run" : "was not sent";
    super("no_result", `command ${id} ${what}: ${cause instanceof Error ? cause.message : String(cause)}`, { cause });
  }
}

/** A different command has this ID, so this one does not run. */
export class IdInUseError extends SandmeterError {
  override name = "IdInUseError";

  constructor(readonly id: string) {
    super("id_in_use", `a different command has already used the ID ${id}; send this one under a new ID`);
  }
}

/** A signal, or an output handler that threw, cancelled the command. The name is the one that Node gives an aborted call. */
export class CancelledError extends SandmeterError {
  override name = "AbortError";

  constructor(result: Result, cause: unknown) {
    super("cancelled", `command ${result.id} was cancelled`, { result, cause });
  }
}

/** The stream dropped some output before it was read. What followed was still passed on, and `exec.output_dir` holds all of it. */
export class OutputLostError extends SandmeterError {
  override name = "OutputLostError";

  constructor(
    readonly stream: "stdout" | "stderr",
    /** That of the first missing byte. */
    readonly offset: number,
    /** How many are missing in all. */
    readonly bytes: number,
    result: Result,
  ) {
    super("output_lost", `${bytes} bytes of ${stream}, the first at offset ${offset}, are no longer stored`, { result });
  }
}

/** @internal */
export function errorOf(failure: Failure, result?: Result): SandmeterError {
  return new SandmeterError(failure.code, failure.message, { retryable: failure.retryable, result });
}

/** @internal */
export function hasCode(error: unknown, ...codes: SandmeterError["code"][]): error is SandmeterError {
  return error instanceof SandmeterError && codes.includes(error.code);
}

/** @internal */
export function isRetryable(error: unknown): boolean {
  return error instanceof SandmeterError && error.retryable;
}
