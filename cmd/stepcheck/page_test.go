package main

import (
	"context"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"stepcheck/testdata/need"
)

// inspect returns what is wrong with the page as it is laid out.
const inspect = `(() => {
	const faults = [], root = document.documentElement;
	if (root.scrollWidth > root.clientWidth) faults.push("the page scrolls sideways");
	if (!document.querySelector("figure svg, figure img")) faults.push("there is no plot");
	for (const image of document.images) if (!image.naturalWidth || !image.alt) faults.push("a broken plot: " + image.alt);
	for (const e of document.querySelectorAll("[src], link[href]")) if (!(e.src ?? e.href).startsWith("data:")) faults.push("it loads " + (e.src ?? e.href));
	if (!(document.querySelector(".verdict")?.getBoundingClientRect().bottom < innerHeight)) faults.push("the verdict is not on the first screen");
	if (!document.querySelector(".simulated") && !document.body.innerText.includes("Simulated")) faults.push("it does not say that the log is simulated");
	if (!document.querySelector("#command").innerText.includes("--out")) faults.push("the command is missing");
	if (document.querySelector("u")) faults.push("a file's name became markup");
	return faults;
})()`

// sortByActual clicks that column of the table of sizes, and returns its times in seconds.
const sortByActual = `(() => {
	const section = [...document.querySelectorAll("section")].find(s => s.querySelector("h2")?.textContent === "By phase and size");
	const header = [...section.querySelectorAll("th")].find(th => th.textContent === "actual");
	header.firstChild.click();
	return [...section.querySelector("tbody").rows].map(row => row.cells[header.cellIndex].textContent)
		.map(text => parseFloat(text) / (text.endsWith("ms") ? 1000 : 1));
})()`

func browser(t *testing.T) context.Context {
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(need.Program(t, "chromium")), chromedp.NoSandbox,
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND"), chromedp.WSURLReadTimeout(2*time.Minute))
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	return ctx
}

// evaluate returns what a script gives after the actions.
func evaluate[T any](t *testing.T, ctx context.Context, script string, first ...chromedp.Action[chromedp.Void]) T {
	t.Helper()
	if err := chromedp.Do(ctx, first...); err != nil {
		t.Fatal(err)
	}
	value, err := chromedp.Run(ctx, chromedp.Evaluate[T](script))
	if err != nil {
		t.Fatal(err)
	}
	return value
}

// pageOf runs a command, and returns the address of its page, moved away from its other files.
func pageOf(t *testing.T, args ...string) string {
	out, alone := t.TempDir(), filepath.Join(t.TempDir(), "page.html")
	if output, err := exec.Command("stepcheck", append(args, "--out", out)...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	if err := os.Rename(filepath.Join(out, "report.html"), alone); err != nil {
		t.Fatal(err)
	}
	return (&url.URL{Scheme: "file", Path: filepath.ToSlash(alone)}).String()
}

func TestPagesInChromium(t *testing.T) {
	ctx := browser(t)
	sample := filepath.Join(need.Root(t), "testdata", "sample", "synthetic.log.gz")
	marked := filepath.Join(t.TempDir(), "<u>a_very_long_name_without_a_single_place_at_which_a_line_could_break.log.gz")
	if err := os.Symlink(sample, marked); err != nil {
		t.Skip(err)
	}
	pages := map[string]string{
		"replay": pageOf(t, "replay", marked), "several": pageOf(t, "replay", sample, marked),
		"compare": pageOf(t, "compare", sample, marked), "project": pageOf(t, "project", marked, "--to", "h200"),
		"whatif": pageOf(t, "whatif", marked, "--to", "tp=1,2,load=1x,2x"),
		"plan":   pageOf(t, "plan", marked, "--gpus", "2", "--objective", "tpot=20ms", "-n", "200"),
	}
	for name, address := range pages {
		for _, width := range []int64{1400, 360} {
			if faults := evaluate[[]string](t, ctx, inspect, chromedp.EmulateViewport(width, 800), chromedp.Navigate(address)); len(faults) > 0 {
				t.Errorf("%s, %d wide: %q", name, width, faults)
			}
		}
	}

	up := evaluate[[]float64](t, ctx, sortByActual, chromedp.Navigate(pages["replay"]))
	down := evaluate[[]float64](t, ctx, sortByActual)
	slices.Reverse(down)
	if !slices.IsSorted(up) || !slices.Equal(up, down) || up[0] >= 1 || up[len(up)-1] <= 1 {
		t.Errorf("one click gives %v and two, reversed, %v; want them rising, from milliseconds to seconds", up, down)
	}
}
