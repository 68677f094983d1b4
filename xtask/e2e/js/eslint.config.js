import js from "@eslint/js";

const markup = ["innerHTML", "outerHTML", "insertAdjacentHTML"];

export default [
  js.configs.recommended,
  {
    rules: {
      eqeqeq: "error",
      "prefer-const": "error",
      // tsc knows the browser's globals, and reports any other.
      "no-undef": "off",
      "no-restricted-properties": [
        "error",
        ...markup.map((property) => ({ property, message: "Users' text stays text." })),
      ],
    },
  },
];
