package layout

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"
)

// modelOptDecoder reads NVIDIA's exports. Their activation scales need
// calibration, so there is no encoder.
type modelOptDecoder struct {
	*nameList
	nvfp4 bool
}

type modelOptConfig struct {
	Algorithm string   `json:"quant_algo"`
	GroupSize int      `json:"group_size"`
	Exclude   []string `json:"exclude_modules"`
	Ignore    []string `json:"ignore"`
}

func readModelOpt(m *Model) (decoder, error) {
	m.Layout = ModelOpt
	var inConfig, inFile modelOptConfig
	if err := cmp.Or(m.settings.Decode(&inConfig), m.ModelOpt.Child("quantization").Decode(&inFile)); err != nil {
		return nil, fmt.Errorf("the ModelOpt config: %w", err)
	}
	algorithm := cmp.Or(inConfig.Algorithm, inFile.Algorithm)
	switch group := cmp.Or(inConfig.GroupSize, inFile.GroupSize, 16); {
	case inFile.Algorithm != "" && inFile.Algorithm != algorithm:
		return nil, fmt.Errorf("quant_algo is %q in config.json but %q in hf_quant_config.json", algorithm, inFile.Algorithm)
	case algorithm != "FP8" && algorithm != "NVFP4":
		return nil, fmt.Errorf("quant_algo %q is not handled, need FP8 or NVFP4", algorithm)
	case algorithm == "NVFP4" && group != 16:
		return nil, fmt.Errorf("group_size %d is not handled, need 16", group)
	}
	list, err := m.newNameList("ignore", append(inConfig.Ignore, inFile.Exclude...), func(glob string) string {
		if !strings.Contains(glob, "*") {
			return ""
		}
		return "^" + strings.ReplaceAll(regexp.QuoteMeta(glob), `\*`, ".*") + "$"
	})
	return modelOptDecoder{list, algorithm == "NVFP4"}, err
}

func (d modelOptDecoder) decode(l *layer) error {
	if d.nvfp4 {
		return l.setNVFP4("nvfp4_torchao", "weight_scale_2", "input_scale") // the global scale multiplies
	}
	l.takeInput("input_scale")
	return l.setFloatScales([2]int{}, "weight_scale")
}
