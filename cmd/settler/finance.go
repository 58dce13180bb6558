package main

// financeVerbs are the verbs that finance uses.
type financeVerbs struct{}
