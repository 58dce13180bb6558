export { connect, Sandmeter } from "./client.js";
export type { AcquireOptions, ConnectOptions } from "./client.js";
export { CancelledError, IdInUseError, NoResultError, OutputLostError, SandmeterError } from "./errors.js";
export type { ClientErrorCode } from "./errors.js";
export type * from "./generated/wire.js";
export { newId } from "./ids.js";
export type * from "./options.js";
export { Session } from "./session.js";
export { Terminal } from "./terminal.js";
