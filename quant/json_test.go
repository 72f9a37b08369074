package quant_test

import (
	"encoding/json"
	"testing"

	"github.com/lowbit-go/lowbit/quant"
)

func TestRecipesSurviveJSON(t *testing.T) {
	recipes := []quant.Recipe{{}}
	for _, q := range savedTensors() {
		recipes = append(recipes, q.Recipe())
	}
	for _, want := range recipes {
		var got quant.Recipe
		if check(t, json.Unmarshal(must(json.Marshal(want)), &got)); got != want {
			t.Errorf("%s came back as %s", must(json.Marshal(want)), must(json.Marshal(got)))
		}
	}
}

func TestBadJSONLeavesTheRecipe(t *testing.T) {
	r := quant.FP8()
	read := func(text string) error { return json.Unmarshal([]byte(text), &r) }
	checkErrors(t, map[string]error{
		`unknown preset "fp9"`:    read(`"fp9"`),
		"the element format is":   read(`{}`),
		`unknown field "dither"`:  read(`{"dither": true}`),
		"cannot unmarshal number": read(`8`),
		"the block is -1x0":       read(`{"elem": "int8", "rule": "a/M", "block": [-1, 0]}`),
	})
	if check(t, read("null")); r != quant.FP8() {
		t.Errorf("the recipe became %v", r)
	}
}
