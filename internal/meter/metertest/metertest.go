// Package metertest has the rates by which tests' expected amounts were worked out.
package metertest

import (
	"time"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// Rates are MIOSA's and E2B's prices of October 2026. They stay so when the providers' change.
func Rates() meter.Rates {
	from, usd := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC), decimal.RequireFromString
	rates, err := meter.NewRates([]meter.Rate{
		{Provider: events.E2B, From: from, VCPUHourUSD: usd("0.0504"), GiBHourUSD: usd("0.0162")},
		{Provider: events.MIOSA, From: from, VCPUHourUSD: usd("0.027216"), GiBHourUSD: usd("0.0087075")},
	})
	if err != nil {
		panic(err)
	}
	return rates
}
