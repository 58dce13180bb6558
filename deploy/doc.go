// Package deploy holds the configuration files that a deployment uses, and the
// tests that load them into real servers. It has no code to import.
package deploy
