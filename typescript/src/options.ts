// What the methods take and give. A name in snake_case is a field of the wire format, and is sent as it is.
import type { Commands, Result } from "./generated/wire.js";

/** A result that is known to have these fields. */
export type ResultWith<K extends keyof Result> = Result & Required<Pick<Result, K>>;

/** The result of an exec or a terminal. */
export type ExecOutcome = ResultWith<"exec">;

export interface WaitOptions {
  /** Stops the wait, with a `NoResultError`. It cancels nothing. */
  signal?: AbortSignal | undefined;
}

/** Takes the exact bytes, each once and in order. A promise that it returns is awaited before the next call. */
export type OutputHandler = (bytes: Uint8Array) => unknown;

export interface OutputOptions {
  onStdout?: OutputHandler | undefined;
  onStderr?: OutputHandler | undefined;
  /** Skips as many bytes as the caller already has. */
  stdoutFrom?: number | undefined;
  /** Skips as many bytes as the caller already has. */
  stderrFrom?: number | undefined;
}

export interface FollowOptions extends OutputOptions {
  /** Cancels the command in the sandbox, as a handler that throws does. The call then rejects with a `CancelledError`. */
  signal?: AbortSignal | undefined;
  /** Stops the wait, with a `NoResultError`. The command runs on, and `Session.wait` picks it up. */
  detach?: AbortSignal | undefined;
}

type ProcessOptions = Pick<Commands["exec"], "cwd" | "env" | "timeout_ms" | "run_as">;

export interface CommandOptions extends ProcessOptions, Pick<Commands["exec"], "excerpt_bytes" | "stdin_base64"> {
  /** Store an ID of your own first. After a restart, the same command under it runs nothing twice and gives the same result. */
  id?: string | undefined;
  /** Up to 512 KiB of standard input, which then ends. Upload more, and redirect from that file. */
  stdin?: string | Uint8Array | undefined;
}

export interface ExecOptions extends CommandOptions, FollowOptions {}

export interface TerminalOptions extends ProcessOptions, Pick<Commands["terminal"], "cols" | "rows"> {
  /** Takes what the terminal prints. */
  onData?: OutputHandler | undefined;
  /** Closes the terminal. */
  signal?: AbortSignal | undefined;
}

export interface StatusOptions extends WaitOptions, Pick<Commands["status"], "wait_ms"> {}

export interface KeepAliveOptions extends Pick<Commands["acquire"], "lease_ms"> {
  /** Is told of a failure that will not pass, after which there are no more renewals. */
  onError?: ((error: unknown) => void) | undefined;
}

export interface CopyOptions {
  /** Ends the copy, and removes its draft. */
  signal?: AbortSignal | undefined;
  /** Is told how many bytes have been copied, out of how many. For the download of a folder, both count its compressed archive. */
  onProgress?: ((done: number, total: number) => void) | undefined;
}

export interface WriteOptions extends Pick<Commands["file_write"], "mode">, Pick<CopyOptions, "signal"> {}

/** Text is written as UTF-8. */
export type Content = string | Uint8Array | AsyncIterable<string | Uint8Array>;

/** What a copy did. */
export interface Copied {
  /** The number of regular files. */
  files: number;
  /** The size of those files. */
  bytes: number;
  /**
   * The paths, from the folder, of what was left out: sockets, FIFOs, devices, names
   * that are not UTF-8 and, in a download, links that lead out of the folder.
   */
  skipped: string[];
}
