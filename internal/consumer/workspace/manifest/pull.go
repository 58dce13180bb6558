package manifest

// Pull lists, in order, what a sandbox has to write or delete to hold this checkpoint, which must be resolved.
func (m *Manifest) Pull(seen Seen) (wanted []*Entry) {
	// The names of one file are written together, or they would no longer be links to each other.
	linked := map[uint64]bool{}
	for _, e := range m.Entries {
		if e.Inode != 0 && !seen.Has(e.Rev) {
			linked[e.Inode] = true
		}
	}
	for _, e := range m.Entries {
		if !seen.Has(e.Rev) || linked[e.Inode] {
			wanted = append(wanted, e)
		}
	}
	return wanted
}
