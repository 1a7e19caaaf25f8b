package chart_test

import (
	"bytes"
	"encoding/xml"
	"image"
	"image/color"
	"image/png"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"stepcheck/report/chart"
)

func drawn(t *testing.T, c chart.Picture) image.Image {
	t.Helper()
	var file bytes.Buffer
	if err := (chart.Plot{Chart: c}).WritePNG(&file, ""); err != nil {
		t.Fatal(err)
	}
	img, err := png.Decode(&file)
	if err != nil {
		t.Fatal(err)
	}
	return img
}

// extent returns the smallest rectangle that holds every pixel of a colour.
func extent(img image.Image, c color.RGBA) (r image.Rectangle) {
	for y := range img.Bounds().Dy() {
		for x := range img.Bounds().Dx() {
			if img.At(x, y) == c {
				r = r.Union(image.Rect(x, y, x+1, y+1))
			}
		}
	}
	return r
}

func TestBarsAreToScale(t *testing.T) {
	blue, orange := color.RGBA{0x00, 0x72, 0xb2, 0xff}, color.RGBA{0xe6, 0x9f, 0x00, 0xff}
	img := drawn(t, chart.Chart{Series: []chart.Series{
		{Kind: chart.Bars, Points: []chart.Point{{Y: 30}}}, {Kind: chart.Bars, Points: []chart.Point{{Y: 90}}},
	}})
	low, high := extent(img, blue), extent(img, orange)
	if ratio := float64(high.Dy()) / float64(low.Dy()); math.Abs(ratio-3) > 0.05 || low.Max.Y != high.Max.Y || low.Overlaps(high) {
		t.Errorf("the bars are %v and %v; want them side by side, one three times as tall", low, high)
	}
	if left := extent(drawn(t, chart.Chart{}), blue); !left.Empty() {
		t.Errorf("an empty chart shows %v of the one before", left)
	}
}

func TestAwkwardValuesAreDrawn(t *testing.T) {
	values := []float64{0, 1, 1 + 1e-15, -3, 1e-300, 1e300, 7e12, math.NaN(), math.Inf(1), math.Inf(-1)}
	random := rand.New(rand.NewPCG(3, 4))
	value := func() float64 { return values[random.IntN(len(values))] }
	for i := range 32 {
		c := chart.Chart{Title: strings.Repeat("long\n", i*i), X: chart.Axis{Log: i&4 > 0}, Y: chart.Axis{Log: i&8 > 0, Zero: i&16 > 0}}
		s := chart.Series{Name: c.Title, Kind: chart.Kind(i % 4)}
		for range random.IntN(5) {
			s.Points, s.Spans = append(s.Points, chart.Point{X: value(), Y: value()}), append(s.Spans, chart.Span{Low: value(), High: value()})
		}
		c.Series = []chart.Series{s, chart.Level("", value()), chart.Diagonal("")}
		if size := drawn(t, c).Bounds().Size(); size != image.Pt(1080, 660) {
			t.Errorf("%+v is %v", c, size)
		}
	}
}

func TestAThinnedScatterKeepsItsOutlierAndItsTip(t *testing.T) {
	random, cloud := rand.New(rand.NewPCG(5, 6)), chart.Series{Kind: chart.Dots}
	for range 20000 {
		cloud.Points, cloud.Tips = append(cloud.Points, chart.Point{X: random.Float64(), Y: random.Float64()}), append(cloud.Tips, "usual")
	}
	cloud.Points, cloud.Tips = append(cloud.Points, chart.Point{X: 0.5, Y: 9}), append(cloud.Tips, "<stall>")
	svg := chart.Plot{Chart: chart.Chart{Series: []chart.Series{cloud}}}.SVG(50)
	if err := xml.Unmarshal([]byte(svg), new(any)); err != nil {
		t.Fatal(err)
	}
	if tips := strings.Count(svg, "<title>"); tips > 50 || tips < 20 || !strings.Contains(svg, "<title>&lt;stall&gt;</title>") {
		t.Errorf("%d tips, want 20 to 50 with the outlier's:\n%s", tips, svg)
	}
}

func TestLongLabelsThatDifferAtTheirEndStayApart(t *testing.T) {
	start := strings.Repeat("h100-sxm,", 8)
	svg := chart.Plot{Chart: chart.Chart{Series: []chart.Series{
		{Kind: chart.Dots, Points: []chart.Point{{X: 1, Y: 1}, {X: 1, Y: 1}, {X: 9, Y: 9}}, Labels: []string{start + "256", start + "512"}},
	}}}.SVG(0)
	if !strings.Contains(svg, ",256</text>") || !strings.Contains(svg, ",512</text>") {
		t.Errorf("a label is missing, or cut at its end:\n%s", svg)
	}
}
