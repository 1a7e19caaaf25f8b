package model_test

import (
	"os"
	"strings"
	"testing"

	"stepcheck/model"
)

func TestLookupDeviceTakesTheDriversNames(t *testing.T) {
	for name, want := range map[string]string{
		"NVIDIA H100 80GB HBM3": "h100-sxm hopper", "NVIDIA H100 PCIe": "h100-pcie hopper", "NVIDIA H100 NVL": "h100-nvl hopper",
		"NVIDIA A100-SXM4-40GB": "a100-sxm-40 ampere", "NVIDIA A100 80GB PCIe": "a100-pcie-80 ampere", "NVIDIA A10": "a10 ampere-gddr",
		"NVIDIA H200": "h200 hopper", "NVIDIA H20": "h20 h20", "NVIDIA B300 SXM6 AC": "b300 blackwell", "NVIDIA L40S": "l40s ada",
		"NVIDIA GeForce RTX 4090": "rtx-4090 geforce", "NVIDIA RTX A6000": "rtx-a6000 ampere-gddr",
		"NVIDIA RTX PRO 6000 Blackwell Server Edition": "rtx-pro-6000-server blackwell-gddr", "AMD Instinct MI300X": "mi300x cdna",
		"NVIDIA A10G": "a10g ampere-gddr", "NVIDIA H200 NVL": "h200-nvl hopper", "NVIDIA GH200 480GB": "gh200 hopper", "Tesla T4": "t4 generic",
		"NVIDIA GB300": "gb300 blackwell", "NVIDIA GB10": "gb10 gb10", "NVIDIA H800": "h800 hopper", "NVIDIA L20": "l20 l20",
		"AMD Instinct MI350X": "mi350x cdna4", "Intel(R) Arc(TM) Pro B70 Graphics": "arc-pro-b70 battlemage",
		"Intel(R) Arc(TM) Pro B60 Graphics": "arc-pro-b60 battlemage", "bmg24": "arc-pro-b60 battlemage",
	} {
		if d, err := model.LookupDevice(name); err != nil || d.ID+" "+d.Family != want {
			t.Errorf("%s: got %s %s and %v", name, d.ID, d.Family, err)
		}
	}
	// These differ from catalogue devices of a like name.
	for _, name := range []string{"NVIDIA L40", "NVIDIA H800 PCIe", "NVIDIA H20-3e", "NVIDIA GeForce RTX 4090 D", ""} {
		_, err := model.LookupDevice(name)
		wantError(t, err, "unknown device")
	}
}

func TestDeviceFileOfVersion1OpensWhole(t *testing.T) {
	f, err := os.Open("../testdata/compat/device-v1.yaml")
	check(t, err)
	defer f.Close()
	got, err := model.ReadDevice(f)
	check(t, err)
	want := model.Device{
		ID: "next", Name: "Next chip", Family: "hopper", BF16TFLOPS: 1500, FP8TFLOPS: 3000, INT8TOPS: 2900, FP4TFLOPS: 6000,
		MemoryGB: 192, BandwidthGBs: 6000, Link: "mesh", LinkGBs: 100, Watts: 800,
	}
	if got != want {
		t.Errorf("got %+v", got)
	}
}

func TestReadDevice(t *testing.T) {
	d, err := model.ReadDevice(strings.NewReader("bandwidth-gbs: 6700\nbase: h100\n"))
	if err != nil || d.BandwidthGBs != 6700 || d.BF16TFLOPS != 989.4 || d.Family != "hopper" || d.ID != "" {
		t.Errorf("got %+v and %v", d, err)
	}
	for text, want := range map[string]string{
		"schema: stepcheck.device/2":         "newer release",
		"bf16_tflops: 100\nmemory_gb: 8":     "needs bandwidth_gbs",
		"base: h100\nbandwidth_gb: 1":        "did you mean",
		"base: h100\nbandwidth_gbs: 3.35e12": "in that unit",
		"base: h100\nmemory_gb: .nan":        "memory_gb is NaN",
		"base: h100\nfamily: hoper":          `did you mean "hopper"`,
		"base: h100\nlink: nvlink":           "unknown link",
		"base: h1000":                        "base: unknown device",
	} {
		_, err := model.ReadDevice(strings.NewReader(text))
		wantError(t, err, want)
	}
}

// ECC or a decimal gigabyte takes a sixteenth of these datasheets' memory, which is much of what
// the weights leave. The figures are nvidia-smi's, in MiB.
func TestMemoryIsWhatTheDriverReports(t *testing.T) {
	for name, mebibytes := range map[string]float64{"l4": 23034, "l40s": 46068, "a10": 23028, "a40": 46068, "b300": 275040} {
		device, err := model.LookupDevice(name)
		check(t, err)
		within(t, name, device.MemoryGB, mebibytes/1024, 0.002)
	}
}
