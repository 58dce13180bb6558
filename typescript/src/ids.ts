import { randomUUID } from "node:crypto";
import { SandmeterError } from "./errors.js";

/** Makes an ID for a command or a session. */
export function newId(): string {
  return randomUUID();
}

/**
 * Refuses an ID before it can become part of a subject, or be left out of a command and so widen it.
 * @internal
 */
export function checkedId(field: string, id: unknown): string {
  if (typeof id !== "string" || !/^[A-Za-z0-9_-]{1,128}$/.test(id)) {
    throw new SandmeterError("invalid_command", `${field} must be 1 to 128 of A-Z, a-z, 0-9, _ and -`);
  }
  return id;
}
