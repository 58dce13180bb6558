// Package upgrade rolls a deployment from the first release to today's programs.
// Its test needs that release's programs, so .ci/steps/upgrade runs it.
package upgrade
