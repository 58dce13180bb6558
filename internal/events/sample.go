package events

import "encoding/json"

// Sample is a live reading of a sandbox's load.
type Sample struct {
	CPUPercent    float64 `json:"cpu_percent"`
	MemoryPercent float64 `json:"memory_percent"`
	DiskPercent   float64 `json:"disk_percent"`
	// Warnings names what is above 95% CPU, or 90% memory or disk.
	Warnings []string `json:"warnings"`
}

// Sampled is the metrics field of a result. It is left out unless Asked, and
// is null when Sample is nil.
type Sampled struct {
	Asked  bool
	Sample *Sample
}

// MarshalJSON writes the sample or null.
func (s Sampled) MarshalJSON() ([]byte, error) { return json.Marshal(s.Sample) }

// UnmarshalJSON reads a sample or null.
func (s *Sampled) UnmarshalJSON(data []byte) error {
	s.Asked = true
	return json.Unmarshal(data, &s.Sample)
}
