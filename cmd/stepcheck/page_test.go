package main

import (
	"context"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"stepcheck/testdata/need"
)

// inspect returns what is wrong with the page as it is laid out.
const inspect = `(() => {
	const faults = [], root = document.documentElement;
	if (!(document.querySelector(".verdict")?.getBoundingClientRect().bottom < innerHeight)) faults.push("the verdict is not on the first screen");
	for (const part of document.querySelectorAll("details")) part.open = true;
	if (root.scrollWidth > root.clientWidth) faults.push("the page scrolls sideways");
	if (!document.querySelector("svg title")) faults.push("no plot has a mark that says what it is");
	for (const svg of document.querySelectorAll("svg")) {
		const labels = [...svg.querySelectorAll("text")].map(e => ({ text: e.textContent, box: e.getBBox() })), slack = 4;
		labels.forEach(({ text, box: a }, i) => {
			if (a.x < -slack || a.x + a.width > svg.viewBox.baseVal.width + slack) faults.push("a label is cut off: " + text);
			for (const { text: other, box: b } of labels.slice(0, i)) {
				if (text === other && /[a-z]{2}/.test(text)) faults.push("a label repeats: " + text);
				if (a.x + slack < b.x + b.width && b.x + slack < a.x + a.width && a.y + slack < b.y + b.height && b.y + slack < a.y + a.height) faults.push(text + " overlaps " + other);
			}
		});
	}
	for (const e of document.querySelectorAll("[src], link[href]")) if (!(e.src ?? e.href).startsWith("data:")) faults.push("it loads " + (e.src ?? e.href));
	if (!document.querySelector(".simulated")) faults.push("it does not say that the log is simulated");
	if (document.title.endsWith("stepcheck") && !document.querySelector("#command").innerText.includes("--out")) faults.push("the command is missing");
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

// tapADot returns the tip that a tap on a plot's last dot shows, and what that dot is.
const tapADot = `(() => {
	const dot = [...document.querySelectorAll("circle")].at(-1);
	dot.scrollIntoView({ block: "center" });
	const box = dot.getBoundingClientRect(), tip = document.getElementById("tip");
	dot.dispatchEvent(new PointerEvent("pointerdown", { bubbles: true, clientX: box.x + box.width / 2, clientY: box.y + box.height / 2 }));
	return [tip.hidden ? "" : tip.textContent, dot.textContent];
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
func pageOf(t *testing.T, program string, args ...string) string {
	out, alone := t.TempDir(), filepath.Join(t.TempDir(), "page.html")
	if output, err := exec.Command(program, append(args, "--out", out)...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	if err := os.Rename(filepath.Join(out, "report.html"), alone); err != nil {
		t.Fatal(err)
	}
	return (&url.URL{Scheme: "file", Path: filepath.ToSlash(alone)}).String()
}

func TestPagesInChromium(t *testing.T) {
	need.Time(t)
	ctx := browser(t)
	sample := filepath.Join(need.Root(t), "testdata", "sample", "synthetic.log.gz")
	marked := filepath.Join(t.TempDir(), "<u>a_very_long_name_without_a_single_place_at_which_a_line_could_break.log.gz")
	if err := os.Symlink(sample, marked); err != nil {
		t.Skip(err)
	}
	stepload, runs := filepath.Join(t.TempDir(), "stepload"), t.TempDir()
	mustWork(t, exec.Command("go", "build", "-o", stepload, "../stepload").Run())
	simulate := strings.Fields("simulate -m llama-3.1-8b -d h100-sxm -n 200 --rate 10")
	for _, budget := range []string{"256", "512"} {
		mustWork(t, exec.Command(stepload, append(simulate, "--max-num-batched-tokens", budget, "-o", filepath.Join(runs, budget))...).Run())
	}
	const stepcheck = "stepcheck"
	pages := map[string]string{
		"replay": pageOf(t, stepcheck, "replay", marked), "several": pageOf(t, stepcheck, "replay", sample, marked),
		"compare": pageOf(t, stepcheck, "compare", sample, marked), "project": pageOf(t, stepcheck, "project", marked, "--to", "h200"),
		"diagnose": pageOf(t, stepcheck, "diagnose", marked),
		"grid":     pageOf(t, stepcheck, "whatif", marked, "--to", "tp=1,2,load=1x,2x"),
		"whatif":   pageOf(t, stepcheck, "whatif", marked, "--to", "h100-sxm,max-num-batched-tokens=256,512"),
		"plan":     pageOf(t, stepcheck, "plan", marked, "--gpus", "2", "--objective", "tpot=20ms", "-n", "200"),
		"run":      pageOf(t, stepload, simulate...),
		"runs":     pageOf(t, stepload, "report", filepath.Join(runs, "256"), filepath.Join(runs, "512")),
		"capacity": pageOf(t, stepload, strings.Fields("simulate -m llama-3.1-8b -d h100-sxm -n 200 --search --objective tpot=20ms --to tp=1,2")...),
	}
	for name, address := range pages {
		for _, width := range []int64{1280, 390} {
			if faults := evaluate[[]string](t, ctx, inspect, chromedp.EmulateViewport(width, 800), chromedp.Navigate(address)); len(faults) > 0 {
				t.Errorf("%s, %d wide: %q", name, width, faults)
			}
		}
	}

	if tip := evaluate[[]string](t, ctx, tapADot, chromedp.Navigate(pages["replay"])); tip[0] == "" || tip[0] != tip[1] {
		t.Errorf("a tap on %q shows %q", tip[1], tip[0])
	}
	up := evaluate[[]float64](t, ctx, sortByActual, chromedp.Navigate(pages["replay"]))
	down := evaluate[[]float64](t, ctx, sortByActual)
	slices.Reverse(down)
	if !slices.IsSorted(up) || !slices.Equal(up, down) || up[0] >= 1 || up[len(up)-1] <= 1 {
		t.Errorf("one click gives %v and two, reversed, %v; want them rising, from milliseconds to seconds", up, down)
	}
}
