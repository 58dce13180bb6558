package events

import "fmt"

// Micros is an amount in millionths of a US dollar.
type Micros int64

// Cent is one US cent.
const Cent Micros = 10_000

// USD gives the exact amount in dollars, with six decimals and no currency sign.
func (m Micros) USD() string {
	sign, whole, part := "", int64(m)/1e6, int64(m)%1e6
	if m < 0 {
		sign, whole, part = "-", -whole, -part
	}
	return fmt.Sprintf("%s%d.%06d", sign, whole, part)
}
