package chart

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"image"
	"image/color"
	"image/draw"
	"io"
	"math"
	"sync"

	"git.sr.ht/~sbinet/gg"
	"github.com/klauspost/compress/zlib"
	xfont "golang.org/x/image/font"
	"golang.org/x/image/math/fixed"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/vgimg"
)

const (
	dpi   = 144
	scale = dpi / 72.0 // pixels in a point
)

// A raster is gonum's image canvas, with direct ways to draw what a chart has much of.
// It is never rotated or moved.
type raster struct {
	*vgimg.Canvas
	*tools
	color color.Color
	faces map[font.Font]xfont.Face
}

// tools are the large things that drawing needs. They are reused, so that the peak of a
// program's memory does not depend on when the collector happens to run.
type tools struct {
	image      *image.RGBA
	compressor *zlib.Writer
	compressed bytes.Buffer
}

var spareTools = sync.Pool{New: func() any {
	const quick = 1
	compressor, _ := zlib.NewWriterLevel(nil, quick) // fails only for an unknown level
	return &tools{image: &image.RGBA{}, compressor: compressor}
}}

// resize gives the image its bounds. It has room for a stack of two, so that most sheets share its pixels.
func (t *tools) resize(width, height int) {
	const usualHeight = int((sheetHeight + panelHeight) * scale)
	if cap(t.image.Pix) < 4*width*height {
		t.image.Pix = make([]byte, 4*width*max(height, usualHeight))
	}
	t.image = &image.RGBA{Pix: t.image.Pix[:4*width*height], Stride: 4 * width, Rect: image.Rect(0, 0, width, height)}
}

func newRaster(height vg.Length) *raster {
	tools, _ := spareTools.Get().(*tools)
	tools.resize(int(sheetWidth*scale), int(height*scale))
	img := tools.image
	pen := gg.NewContextForRGBA(img)
	pen.SetLineCapButt()
	pen.SetLineJoinBevel()
	pen.InvertY()
	canvas := vgimg.NewWith(vgimg.UseImageWithContext(img, pen), vgimg.UseDPI(dpi))
	return &raster{Canvas: canvas, tools: tools, color: color.Black, faces: map[font.Font]xfont.Face{}}
}

func (s *raster) pixel(p vg.Point) (x, y float64) {
	return float64(p.X) * scale, float64(s.image.Rect.Max.Y) - float64(p.Y)*scale
}

func (s *raster) SetColor(c color.Color) {
	s.color = c
	s.Canvas.SetColor(c)
}

// FillString copies glyphs to the image, where gonum's would resample each one.
func (s *raster) FillString(f font.Face, at vg.Point, text string) {
	if s.faces[f.Font] == nil {
		s.faces[f.Font] = f.FontFace(dpi)
	}
	x, y := s.pixel(at)
	pen := xfont.Drawer{Dst: s.image, Src: image.NewUniform(s.color), Face: s.faces[f.Font], Dot: fixed.P(round(x), round(y))}
	pen.DrawString(text)
}

func round(v float64) int { return int(math.Round(v)) }

func (s *raster) box(from, to vg.Point, c color.RGBA, _ tip) {
	x0, y0 := s.pixel(from)
	x1, y1 := s.pixel(to)
	draw.Draw(s.image, image.Rect(round(x0), round(y0), round(x1), round(y1)), image.NewUniform(c), image.Point{}, draw.Src)
}

// dot blends a disc with a soft edge into the image.
func (s *raster) dot(d dot) {
	if d.radius == 0 {
		return
	}
	cx, cy := s.pixel(d.at)
	r, c := float64(d.radius)*scale+0.5, d.color
	box := image.Rect(int(cx-r), int(cy-r), int(cx+r)+1, int(cy+r)+1).Intersect(s.image.Rect)
	for y := box.Min.Y; y < box.Max.Y; y++ {
		for x := box.Min.X; x < box.Max.X; x++ {
			dx, dy := float64(x)+0.5-cx, float64(y)+0.5-cy
			cover := r - math.Sqrt(dx*dx+dy*dy)
			if cover <= 0 {
				continue
			}
			alpha := int(256 * d.opacity * min(cover, 1))
			p := s.image.Pix[s.image.PixOffset(x, y):][:3]
			p[0], p[1], p[2] = blend(p[0], c.R, alpha), blend(p[1], c.G, alpha), blend(p[2], c.B, alpha)
		}
	}
}

// blend moves from towards to by alpha, in 256ths.
func blend(from, to uint8, alpha int) uint8 {
	return uint8((int(from)*(256-alpha) + int(to)*alpha) >> 8)
}

// finish writes the image, which must not be used again.
func (s *raster) finish(w io.Writer) error {
	defer spareTools.Put(s.tools)
	return s.encodePNG(w)
}

// encodePNG writes the image with no row filters, which a chart of mostly flat colour does not
// need. image/png cannot skip choosing them: at its fastest it takes 22 ms a plot to this one's
// 7 ms (BenchmarkEncode), and nine plots would add a tenth to a replay of 730 MB.
func (t *tools) encodePNG(w io.Writer) (err error) {
	const bitDepth, truecolor = 8, 2
	img, z, width, height := t.image, t.compressor, t.image.Rect.Dx(), t.image.Rect.Dy()
	t.compressed.Reset()
	z.Reset(&t.compressed)
	row := make([]byte, 1+3*width+2) // the filter, the pixels, and room for the last write's spare bytes
	for y := range height {
		from := img.Pix[y*img.Stride:]
		for to := row[1:]; len(from) >= 8 && len(to) >= 8; from, to = from[8:], to[6:] { // two pixels; the width is even
			both := binary.LittleEndian.Uint64(from)
			binary.LittleEndian.PutUint64(to, both&0xffffff|both>>32<<24)
		}
		_, err = z.Write(row[:len(row)-2]) // an error is sticky, so the last one tells
	}
	err = errors.Join(err, z.Close())
	if err != nil {
		return err
	}
	header := binary.BigEndian.AppendUint32(nil, uint32(width))
	header = binary.BigEndian.AppendUint32(header, uint32(height))
	file := append(make([]byte, 0, t.compressed.Len()+64), "\x89PNG\r\n\x1a\n"...)
	file = appendChunk(file, "IHDR", append(header, bitDepth, truecolor, 0, 0, 0))
	file = appendChunk(file, "IDAT", t.compressed.Bytes())
	_, err = w.Write(appendChunk(file, "IEND", nil))
	return err
}

func appendChunk(file []byte, kind string, data []byte) []byte {
	file = binary.BigEndian.AppendUint32(file, uint32(len(data)))
	start := len(file)
	file = append(append(file, kind...), data...)
	return binary.BigEndian.AppendUint32(file, crc32.ChecksumIEEE(file[start:]))
}
