package chart_test

import (
	"bytes"
	"fmt"
	"image/png"
	"log"

	"stepcheck/report/chart"
)

func Example() {
	c := chart.Chart{
		Title: "Latency against throughput",
		X:     chart.Axis{Label: "output tokens a second"},
		Y:     chart.Axis{Label: "p99 latency (ms)", Log: true},
		Series: []chart.Series{
			{Name: "one GPU", Points: []chart.Point{{X: 400, Y: 31}, {X: 900, Y: 48}, {X: 1300, Y: 410}}},
			chart.Level("objective", 100),
		},
	}
	var file bytes.Buffer
	if err := (chart.Plot{Chart: c}).WritePNG(&file, ""); err != nil {
		log.Fatal(err)
	}
	image, err := png.Decode(&file)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(image.Bounds().Size())
	// Output: (1080,660)
}
