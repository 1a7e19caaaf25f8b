package chart

import (
	"bytes"
	"image"
	"image/png"
	"io"
	"math/rand/v2"
	"testing"
)

// BenchmarkEncode sets the encoder beside image/png at its fastest, on a scatter as a replay draws it.
func BenchmarkEncode(b *testing.B) {
	dots, random := Series{Kind: Dots}, rand.New(rand.NewPCG(1, 1))
	for range 4000 {
		dots.Points = append(dots.Points, Point{random.ExpFloat64(), random.NormFloat64()})
	}
	var file bytes.Buffer
	if err := (Plot{Chart: Chart{Title: "A scatter", Series: []Series{dots}}}).WritePNG(&file, ""); err != nil {
		b.Fatal(err)
	}
	drawn, err := png.Decode(&file)
	if err != nil {
		b.Fatal(err)
	}
	t, _ := spareTools.Get().(*tools)
	t.resize(drawn.Bounds().Dx(), drawn.Bounds().Dy())
	copy(t.image.Pix, drawn.(*image.RGBA).Pix)
	library := png.Encoder{CompressionLevel: png.BestSpeed}
	for name, encode := range map[string]func() error{
		"own":     func() error { return t.encodePNG(io.Discard) },
		"library": func() error { return library.Encode(io.Discard, t.image) },
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if err := encode(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
