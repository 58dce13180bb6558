// Compiles the package. In a fresh clone it first installs the compiler, so that `npm pack` is all that it takes.
import { execFileSync } from "node:child_process";
import { existsSync, rmSync } from "node:fs";
import process from "node:process";

// Standard output stays npm's, which prints the tarball's name there.
const run = (program, ...args) => execFileSync(program, args, { stdio: ["ignore", 2, 2] });

const compiler = "node_modules/typescript/bin/tsc";
if (!existsSync(compiler)) {
  run("npm", "ci", "--include=dev", "--ignore-scripts", "--no-dry-run", "--no-global", "--no-audit", "--no-fund");
}
rmSync("dist", { recursive: true, force: true });
run(process.execPath, compiler);
