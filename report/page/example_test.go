package page_test

import (
	"fmt"
	"log"
	"strings"

	"stepcheck/model/human"
	"stepcheck/report/chart"
	"stepcheck/report/page"
	"stepcheck/report/table"
)

func ExamplePage() {
	targets := table.Table{Header: []string{"target", "p99 ITL"}}
	targets.Add("<budget 512>", human.Seconds(0.0412))
	tradeOff := chart.Chart{
		Title: "TTFT against ITL", X: chart.Axis{Label: "p99 ITL (ms)"}, Y: chart.Axis{Label: "mean TTFT (ms)"},
		Series: []chart.Series{{Kind: chart.Dots, Points: []chart.Point{{X: 41, Y: 310}, {X: 430, Y: 240}}, Labels: []string{"512", "8,196"}}},
	}
	p := page.Page{
		Title: "What if", Verdict: "A budget of 512 tokens cuts p99 ITL tenfold.", Tone: page.Good,
		Next:  []page.Action{{Text: "Try it.", Command: "vllm serve MODEL --max-num-batched-tokens 512"}},
		Lead:  []page.Table{{Title: "Targets", Table: targets}},
		Plots: []page.Plot{{Name: "trade-off", Caption: "Lower left is better.", Chart: tradeOff}},
	}
	var html strings.Builder
	if err := p.Write(&html); err != nil {
		log.Fatal(err)
	}
	fmt.Println(strings.Contains(html.String(), "&lt;budget 512&gt;"), strings.Count(html.String(), "<img"))
	// Output: true 1
}
