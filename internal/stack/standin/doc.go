// Package standin holds the terms in which a test drives a stand-in. Its folders
// miosa, e2b and posthog serve imitations of those services on loopback, for
// tests, benchmarks and trying Sandmeter out.
//
// They are no security boundary. A sandbox is a folder, its commands are real
// processes of the current OS user, and both commands and file calls reach
// whatever that user can. The generated keys only keep other local users out.
//
// They follow the providers' public sources and have never been compared with
// the hosted services. Where those sources disagree, a switch selects the form.
// They share no code with the production clients, so that each checks the other.
//
// A sandbox's Runs are the truth that a ledger is judged by: no switch or fault
// that changes what a provider reports changes them.
package standin
